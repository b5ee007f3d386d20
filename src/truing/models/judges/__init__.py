"""The LLM judge: yes/no questions about replies, answered by other models whose precision is measured."""
