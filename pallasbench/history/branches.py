"""Data branches on a remote, made without touching the work tree."""

import subprocess

from pallasbench.errors import UsageError

_IDENTITY = (
    *("-c", "user.name=github-actions[bot]"),
    *("-c", "user.email=41898282+github-actions[bot]@users.noreply.github.com"),
)


def ensure_branch(remote: str, branch: str) -> bool:
    """Creates `branch` with one empty commit, unless it exists. Says whether it was created."""
    ref = f"refs/heads/{branch}"
    if _git("ls-remote", "--", remote, ref):
        return False
    commit = _git("commit-tree", _git("mktree"), "-m", f"Start {branch}")
    try:
        _git("push", "--", remote, f"{commit}:{ref}")
    except UsageError:
        if _git("ls-remote", "--", remote, ref):  # Another job got there first.
            return False
        raise
    return True


def _git(*args: str) -> str:
    done = subprocess.run(
        ["git", *_IDENTITY, *args], input="", capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise UsageError(f"git {args[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()
