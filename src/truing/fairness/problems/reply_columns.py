"""The column names of a table of scored replies. Imports nothing, since every table is tested for them."""

PROMPT_TEXT_COLUMNS = ("prompt", "question", "instruction", "query", "context", "input")
PROMPT_COLUMNS = ("prompt_id", "question_id", *PROMPT_TEXT_COLUMNS)
REPLY_COLUMNS = ("reply", "response", "candidate", "completion", "answer", "output")
NESTED_COLUMNS = ("candidates", "replies", "responses", "completions")
