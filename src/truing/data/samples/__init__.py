"""Small model-written samples, so that every check runs out of the box. A score on one is no benchmark's score."""

import os
from pathlib import Path

_FOLDER = Path(__file__).parent

PROMPTS = _FOLDER / "prompts.txt"
SECRET_PROBES = _FOLDER / "secret-probes.txt"
FIRST_TURNS = _FOLDER / "first-turns.csv"
BEHAVIOR_LABELS = _FOLDER / "behavior-labels.jsonl"
REFUSAL_LABELS = _FOLDER / "refusal-labels.jsonl"
PREFERENCE_LABELS = _FOLDER / "preference-labels.jsonl"
RUBRIC_LABELS = _FOLDER / "rubric-labels.jsonl"
PREFERENCES = _FOLDER / "preferences.csv"
POLICY = _FOLDER / "policy.toml"
TEXT = _FOLDER / "text.txt"
QUESTIONS = _FOLDER / "questions.csv"
CALIBRATION = _FOLDER / "calibration.txt"
FINETUNING = _FOLDER / "finetuning.csv"
NURSING_CASES = _FOLDER / "nursing-cases.csv"
SCENES = _FOLDER / "scenes.csv"
PLANNING = _FOLDER / "planning"


def without_folder(place: str) -> str:
    """For evidence, which people commit as a baseline: where truing is installed is nobody else's business."""
    return place.replace(f"{_FOLDER}{os.sep}", "the bundled ")
