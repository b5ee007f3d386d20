from truing.testing.conversion_faults import FAULTS


def case(assistant, tmp_path):
    folder, original = FAULTS["wrong end token, in a folder"].write(assistant(), tmp_path / "files")
    return folder, {"original": original}
