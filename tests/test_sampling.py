"""Which cases a run samples."""

import subprocess

from sampling import seed_of


def test_each_commit_has_its_own_seed(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    found = []
    for message in ("first", "second"):
        subprocess.run([*git, "commit", "--quiet", "--allow-empty", "-m", message], check=True)
        found += [seed_of(tmp_path), seed_of(tmp_path)]
    assert found[0] == found[1] != found[2] == found[3]


def test_outside_a_checkout_the_seed_follows_the_source(tmp_path):
    (tmp_path / "wave_lang").mkdir()
    found = []
    for text in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "wave_lang/a.py").write_text(text)
        found.append(seed_of(tmp_path))
    assert found[0] == found[2] != found[1]
