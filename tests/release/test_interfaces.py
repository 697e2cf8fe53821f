"""Today's build has all of a release's routes and options, and the crates that its embedding example uses."""

import subprocess

import pytest

from support import REPOSITORY, TARGET, TODAYS_PROGRAMS, embedding, help_texts, openapi
from support.releases import PROGRAMS

# These show that a help text was understood, as an empty list would pass any comparison.
KNOWN_OPTIONS = {
    "egressd": {"egressd --listen"},
    "emulated-host": {"emulated-host --forward"},
    "sandboxd": {
        "sandboxd key create --tenant",
        "sandboxd run -e",
        "sandboxd serve --accel emulated",
        "sandboxd serve --data-dir $SANDBOXD_DATA_DIR",
    },
}


def test_every_route_and_field_remains_and_no_request_needs_more(stored, admin):
    old = openapi.describe(stored.openapi)
    new = openapi.describe(admin.call("GET", "/openapi.json"))
    assert "POST /sandboxes > request > network > secrets > * > hosts" in old
    # 4dd180b described a policy as a map of lists. It took only three keys, which today's document names.
    expected = {name.replace("policy > *", f"policy > {key}") for name in old for key in ["allow", "deny", "always"]}
    assert sorted(expected - new.keys()) == []
    assert openapi.newly_required(old, new) == []


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_subcommand_and_option_remains(release, program):
    old = help_texts.describe(release.programs, [program])
    new = help_texts.describe(TODAYS_PROGRAMS, [program])
    assert KNOWN_OPTIONS[program] <= old
    assert sorted(old - new) == []


def test_the_embedding_example_compiles(release, tmp_path):
    embedding.write_package(release, tmp_path)
    # This writes only to the target directory's `debug`, so today's programs stay as they are.
    command = ["cargo", "check", "--manifest-path", tmp_path / "Cargo.toml", "--target-dir", TARGET]
    subprocess.run(command, cwd=REPOSITORY, check=True)
