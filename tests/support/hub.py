"""A cache that holds models as if they had come from the Hugging Face hub."""

import shutil


def publish(cache, name, revision, folder):
    """Lays a folder out as the hub's cache holds a revision."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", revision.encode().hex().ljust(40, "0")
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
