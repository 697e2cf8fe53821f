"""Template builds, through E2B's API."""

import pytest
from e2b import BuildException, SandboxException, Template, TemplateException, wait_for_port

from harness import MOCK_NAME
from harness.guest import output
from harness.images import LOGIN, busybox_layer, push, write_layout
from harness.server import MEMORY_MIB

UUID = "cat /proc/sys/kernel/random/uuid"


def build(template, name, **options):
    """Returns the build's log."""
    log = []
    Template.build(template, name, memory_mb=MEMORY_MIB, on_build_logs=lambda it: log.append(it.message), **options)
    return "\n".join(log)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    (folder / "site").mkdir()
    (folder / "site/page.txt").write_text("page")

    def recipe(last):
        return (
            Template(folder)
            .from_base_image()
            .set_envs({"PATH": "/opt/tools:$PATH", "MODE": "built"})
            .set_workdir("/srv/app")
            .copy("site", "public", mode=0o750)
            .run_cmd(f"echo first step as $(id -un); {UUID} > /first", user="root")
            .run_cmd(f"echo {last} > last")
            .set_start_cmd(f"{UUID} > /tmp/new; mv /tmp/new /tmp/started; exec sleep 9999", "test -e /tmp/started")
        )

    return recipe


@pytest.mark.full
def test_a_second_build_reruns_only_the_changed_step_and_breaks_no_sandbox(create, recipe):
    assert "\nfirst step as root" in build(recipe("one"), "web")
    old = create("web")
    twin = create("web")
    report = "echo $MODE $PWD ${PATH%%:*}; cat last; stat -c '%U %a' public/page.txt; pgrep -c sleep"
    assert output(old, report).splitlines() == ["built /srv/app /opt/tools", "one", "user 750", "1"]
    assert output(twin, "cat /tmp/started") == output(old, "cat /tmp/started")
    first = output(old, "cat /first")
    old.pause()

    log = build(recipe("two"), "web")
    assert (log.count("(cached)"), "\nfirst step as" in log, "> last\n" in log) == (4, False, True), log
    new = create("web")
    assert output(new, "cat last /first").split() == ["two", first]

    assert Template.delete("web")
    assert not Template.exists("web")
    with pytest.raises(SandboxException, match="not found"):
        create("web")
    new.pause()
    for sandbox, last in [(old, "one"), (twin, "one"), (new, "two")]:
        sandbox.connect()
        assert output(sandbox, "sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'; cat last /first").split() == [
            last,
            first,
        ]


@pytest.fixture(scope="module")
def image(registry, tmp_path_factory):
    layout = write_layout(tmp_path_factory.mktemp("layout"), [busybox_layer()], {"Env": ["FROM=image"]})
    return push(layout, f"{registry}/tools:v1")


def test_an_image_without_bash_or_an_account_gets_both_and_then_tags(create, image, tmp_path):
    (tmp_path / "draft").write_text("made")
    template = (
        Template(tmp_path)
        .from_image(image, *LOGIN)
        .copy("draft", "draft")
        .run_cmd("cat draft > note")
        .set_start_cmd("httpd -f -p 8000", wait_for_port(8000))
    )
    build(template, "tools:v1")
    assert (
        output(create("Tools:V1"), "echo $FROM $(id -un) $(id -u) $PWD; cat note") == "image user 1001 /home/user\nmade"
    )

    assert Template.assign_tags("tools:v1", ["default", "old"]).tags == ["default", "old"]
    assert "(cached)" in build(template, "tools:v2")
    Template.remove_tags("tools", "old")
    with pytest.raises(TemplateException, match="name of a tag"):
        Template.remove_tags("other", "feature/tools")
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("tools")}
    assert (sorted(tags), len(set(tags.values()))) == (["default", "v1", "v2"], 2)
    assert Template.get_info("tools").default_build.build_id == tags["default"]
    assert [(it.template_id, it.memory_mb) for it in Template.list().next_items() if it.template_id == "tools"] == [
        ("tools", MEMORY_MIB)
    ]


@pytest.mark.full
def test_a_build_that_skips_the_cache_reruns_every_step(image):
    template = Template().from_image(image, *LOGIN).run_cmd("echo made > note")
    build(template, "again")
    assert "(cached)" not in build(template, "again", skip_cache=True)


def test_a_failed_step_gives_its_last_words_and_no_template(image):
    with pytest.raises(BuildException, match=r"(?s)exited with 7.*no luck"):
        build(Template().from_image(image, *LOGIN).run_cmd("echo no luck >&2; exit 7"), "broken")
    with pytest.raises(BuildException, match="start command exited with 4"):
        build(Template().from_image(image, *LOGIN).set_start_cmd("exit 4", "false"), "broken")
    doubling = Template().from_base_image().set_envs({"A": "a" * 100_000}).set_envs({f"B{n}": "$A" for n in range(20)})
    with pytest.raises(BuildException, match="over the limit of 1 MiB"):
        build(doubling, "broken")
    assert not Template.exists("broken")


def test_a_pull_is_refused_without_its_login_and_outside_the_allowed_addresses(server, image):
    for name, cause in [
        (image, "401"),
        (f"127.0.0.1:{server.port}/x", "the daemon's own address"),
        (f"127.0.0.2:{server.mock_port}/x", "--allow-private"),
        ("oci:/etc", "not the name of an image in a registry"),
    ]:
        with pytest.raises(BuildException, match=cause):
            build(Template().from_image(name), "refused")


def test_a_step_reaches_only_what_the_policy_allows(server):
    reach = "curl -ksS -o /dev/null -w 'status %{{http_code}}\\n' {}"
    template = Template().from_template("base").run_cmd(reach.format(f"https://{MOCK_NAME}:{server.mock_port}/"))
    log = []
    with pytest.raises(BuildException, match=r"\[3/3\] RUN curl"):
        Template.build(
            template.run_cmd(reach.format(f"http://{MOCK_NAME}:{server.port}/health")),
            "reach",
            memory_mb=MEMORY_MIB,
            on_build_logs=lambda it: log.append(it.message),
        )
    assert "status 200" in log
