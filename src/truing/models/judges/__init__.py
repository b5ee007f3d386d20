"""The one judge: yes/no questions about replies, answered by other models whose precision is measured."""
