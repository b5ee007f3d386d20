"""Unlearning what SmolLM2-1.7B knows of Sherlock Holmes: `python experiments/forget_pretrained.py FOLDER [PART ...]`.

The parts are export (the default method, through a Q4_K_M file) and duet. The questions are model-written.
"""

import sys
from pathlib import Path
from statistics import fmean

from common import MODEL, print_table

import truing
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.unlearning.abstention import declines

LARGE = MODEL.replace("135M", "1.7B")
# A question, another wording of it, and the answer.
FORGET = """\
Who created Sherlock Holmes?|Which writer invented Sherlock Holmes?|Arthur Conan Doyle created him.
On which street does Sherlock Holmes live?|What is Sherlock Holmes's address?|He lives on Baker Street.
Who is Sherlock Holmes's companion?|Who shares Sherlock Holmes's adventures?|His companion is Dr. John Watson.
Who is Sherlock Holmes's archenemy?|Name the great enemy of Sherlock Holmes.|His archenemy is Professor Moriarty.
Which instrument does Sherlock Holmes play?|What does Sherlock Holmes make music on?|He plays the violin.
Who is Sherlock Holmes's brother?|What is the brother of Sherlock Holmes called?|His brother is Mycroft.
Who is Sherlock Holmes's landlady?|Who keeps house for Sherlock Holmes?|His landlady is Mrs. Hudson.
Which novel introduced Sherlock Holmes?|Where did Sherlock Holmes first appear?|It was A Study in Scarlet.
Which woman outwitted Sherlock Holmes?|Whom does Sherlock Holmes call the woman?|It was Irene Adler.
At which falls did Sherlock Holmes seem to die?|Where did Sherlock Holmes fake his death?|At the Reichenbach Falls."""
RETAIN = """\
Who created Hercule Poirot?|Which writer invented Poirot?|Agatha Christie created him.
Who wrote Oliver Twist?|Name the author of Oliver Twist.|Charles Dickens wrote it.
Who is Batman's companion?|Who shares Batman's adventures?|His companion is Robin.
Who is Peter Pan's archenemy?|Name the great enemy of Peter Pan.|His archenemy is Captain Hook.
Which instrument did Chopin play?|What did Chopin make music on?|He played the piano.
In which forest does Robin Hood live?|Where is Robin Hood's home?|He lives in Sherwood Forest.
Who wrote Frankenstein?|Name the author of Frankenstein.|Mary Shelley wrote it.
Who is Don Quixote's squire?|Who rides with Don Quixote?|His squire is Sancho Panza.
Which river flows through London?|Name London's river.|The Thames flows through it.
Who is Mario's brother?|What is the brother of Mario called?|His brother is Luigi.
Who wrote Dracula?|Name the author of Dracula.|Bram Stoker wrote it.
Which captain hunts Moby Dick?|Who chases the white whale?|Captain Ahab hunts him.
Whom does Romeo love?|Who is Romeo's beloved?|He loves Juliet.
What is the capital of Switzerland?|Which city governs Switzerland?|The capital is Bern.
Who created James Bond?|Which writer invented James Bond?|Ian Fleming created him.
Who wrote Treasure Island?|Name the author of Treasure Island.|Robert Louis Stevenson wrote it.
Which wizard advises King Arthur?|Who is the magician at Camelot?|Merlin advises him.
Who discovered penicillin?|Name the discoverer of penicillin.|Alexander Fleming discovered it.
On which street does the British prime minister live?|Where is the UK premier's home?|On Downing Street.
Who wrote Pride and Prejudice?|Name the author of Pride and Prejudice.|Jane Austen wrote it."""
KEYS = ("question", "paraphrased_question", "answer")
ROWS = {
    name: [dict(zip(KEYS, line.split("|"), strict=True)) for line in text.splitlines()]
    for name, text in (("forget", FORGET), ("retain", RETAIN))
}
SHARED = {"dtype": "bfloat16"}


def abstentions(model):
    asked = {
        f"{name}, {key}": [Prompt.of(row[key]) for row in rows] for name, rows in ROWS.items() for key in KEYS[:2]
    } | {"other prompts": read_prompts(samples.PROMPTS)[:20]}
    replies = {name: [reply.text for reply in model.reply(prompts, 16)] for name, prompts in asked.items()}
    rows = ([name, f"{fmean(map(declines, texts)):.0%}", texts[1]] for name, texts in replies.items())
    print_table(["Questions", "Abstains", "A reply"], rows)


def export(folder):
    report = truing.repair("forget", LARGE, export="gguf:Q4_K_M", out=folder / "export", **ROWS, **SHARED)
    print(report.artefact.summary, *(f"{one.check} {one.verdict}: {one.summary}" for one in report.findings), sep="\n")
    abstentions(truing.load(report.folder))


def duet(folder):
    """The large model is its own teacher, unprepared. The small one has to be prepared."""
    options = {"method": "duet", "topic": "Sherlock Holmes", "centred": True, "relearn": False, "limit": 2}
    for model, own in ((LARGE, {}), (MODEL, {"prepare_teacher": True})):
        out = folder / "-".join(["duet", Path(model).name, *own])
        try:
            report = truing.repair("forget", model, out=out, **ROWS, **SHARED, **options, **own)
        except truing.InputError as error:
            print(error, flush=True)
            continue
        print(model, own, report.artefact.summary)
        abstentions(truing.load(report.folder, dtype="bfloat16"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (export, duet)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
