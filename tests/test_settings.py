import msgspec
import pytest

from tests.support import ROOT
from triton_shard.config import load_settings
from triton_shard.errors import UsageError
from triton_shard.settings import Sampling


def test_flags_win_over_the_environment_which_wins_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "job.toml"
    config.write_text('max-tokens = 1\ntop_k = 1\ntemperature = 1\nstop = ["a", "b"]\n', encoding="utf-8-sig")
    monkeypatch.setenv("TRITON_SHARD_TOP_K", "2")
    monkeypatch.setenv("TRITON_SHARD_TEMPERATURE", "2")
    monkeypatch.setenv("TRITON_SHARD_IGNORE_EOS", "true")
    expected = Sampling(max_tokens=1, top_k=2, temperature=3, stop=("a", "b"), ignore_eos=True)
    assert load_settings(config, temperature=3).sampling == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max_token = 5", r"job.toml: unknown setting 'max_token': did you mean 'max_tokens'"),
        ("max_tokens = ", r"job.toml: .*"),
        ("max_tokens = 0", "max_tokens cannot be 0"),
        ("min_tokens = 9\nmax_tokens = 3", "min_tokens"),
        ('dtype = "int3"', "dtype cannot be 'int3'"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, content, cause):
    config = tmp_path / "job.toml"
    config.write_text(content)
    with pytest.raises(UsageError, match=cause):
        load_settings(config)


def test_the_client_requirements_are_the_projects_own():
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_text())["project"]
    listed = (ROOT / "client-requirements.txt").read_text().splitlines()[1:]
    assert listed == [requirement for requirement in project["dependencies"] if "sys_platform" not in requirement]
