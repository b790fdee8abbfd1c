import subprocess
import sys

from harness import ROOT
from histories import git


def ensure(clone):
    script = [sys.executable, ROOT / "scripts/ensure_gh_pages.py"]
    return subprocess.Popen(script, cwd=clone, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_jobs_that_race_make_one_empty_branch_and_leave_the_work_tree_alone(clone):
    assert [job.wait() for job in [ensure(clone) for _ in range(4)]] == [0] * 4
    remote = clone.parent / "remote"
    first = git(remote, "rev-list", "gh-pages")
    assert git(remote, "ls-tree", first) == ""
    assert b"exists" in ensure(clone).communicate()[0]
    assert git(remote, "rev-list", "gh-pages") == first
    assert git(clone, "status", "--porcelain") == "?? work.txt"


def test_a_refused_push_is_an_error(clone):
    hook = clone.parent / "remote/hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    job = ensure(clone)
    assert b"git push failed" in job.communicate()[0]
    assert job.returncode == 2
