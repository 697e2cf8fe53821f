"""Template builds, through E2B's API."""

import pytest
from e2b import (
    BuildException,
    SandboxException,
    Template,
    TemplateBuildStatus,
    TemplateException,
    wait_for_port,
    wait_for_url,
)

from harness import MOCK_NAME
from harness.guest import output
from harness.images import LOGIN, busybox_layer, push, write_layout
from harness.server import LOG, MEMORY_MIB
from harness.waiting import eventually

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

    new.pause(mode="filesystem")
    assert output(new.connect(request_timeout=300), report).splitlines() == [
        "built /srv/app /opt/tools",
        "two",
        "user 750",
        "1",
    ]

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
    with pytest.raises(BuildException, match=r"\[3/4\] RUN curl"):
        Template.build(
            template.run_cmd(reach.format(f"http://{MOCK_NAME}:{server.port}/health")),
            "reach",
            memory_mb=MEMORY_MIB,
            on_build_logs=lambda it: log.append(it.message),
        )
    assert "status 200" in log


def test_a_slim_image_is_provisioned_as_far_as_it_can_be(create, image):
    folders = "mkdir -p /usr/local/lib/made; mkdir -m 700 /usr/local/own"
    template = Template().from_image(image, *LOGIN).run_cmd(folders, user="root").set_user("app")
    log = build(template.run_cmd("touch /code/built"), "slim", skip_cache=True)
    assert "going on without bash curl git sudo" in log, log
    sandbox = create("slim")
    output(sandbox, "touch /usr/local/lib/made/file note /code/built")
    assert output(sandbox, "echo $(id -un) $HOME $(stat -c %a /usr/local/own)") == "app /home/app 700"
    with pytest.raises(BuildException, match="the ready command needs curl"):
        build(template.set_start_cmd("httpd -f", wait_for_url("http://localhost/")), "slim")


@pytest.mark.full
def test_a_missing_tool_is_installed_from_the_images_own_sources(create):
    # Debian without git, whose only source is a folder with a package of that name.
    without_git = """set -e
        mkdir -p /sources/git/DEBIAN /sources/git/usr/bin; cd /sources
        printf '%s\\n' 'Package: git' 'Version: 9:9' 'Architecture: all' 'Maintainer: none' 'Description: git' >control
        cp control git/DEBIAN; cp /bin/echo git/usr/bin/git; dpkg-deb --build git
        { cat control; echo Filename: git.deb; echo Size: $(stat -c %s git.deb); } >Packages
        echo SHA256: $(sha256sum <git.deb | cut -c -64) >>Packages
        rm -f /usr/bin/git /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] file:/sources ./' >/etc/apt/sources.list
    """
    build(Template().from_base_image().run_cmd(without_git, user="root"), "gitless")
    log = build(Template().from_template("gitless"), "provisioned")
    assert output(create("provisioned"), "git installed") == "installed", log


def test_a_builds_limits_bound_its_sandboxes_and_show_in_the_list_of_builds(create, image):
    template = Template().from_image(image, *LOGIN)
    limits = {"max_cpu_count": 1, "max_memory_mb": 2 * MEMORY_MIB, "min_free_disk_mb": 20_000}
    build(template, "limited:v1", tags=["default"], **limits)
    with pytest.raises(BuildException, match="exited with 1"):
        build(template.run_cmd("false"), "limited")
    with pytest.raises(BuildException, match="at most 1 vCPUs, not 2"):
        build(template, "limited", cpu_count=2, **limits)

    def listed(**filters):
        return Template.list_builds("Limited", **filters).next_items()

    failed, ready = listed()
    assert (failed.status, failed.tags) == (TemplateBuildStatus.ERROR, [])
    assert (ready.tags, ready.max_cpu_count, ready.max_memory_mb) == (["default", "v1"], 1, 2 * MEMORY_MIB)
    assert listed(tags=["v1"]) == listed(statuses=[TemplateBuildStatus.READY]) == [ready]
    assert listed(limit=1) == [failed]

    assert int(output(create("limited"), "df -m / | tail -n 1").split()[3]) > 19_000
    with pytest.raises(SandboxException, match=r"^400: the template allows at most 256 MiB"):
        create("limited", memory_mb=3 * MEMORY_MIB)


@pytest.mark.full
def test_a_21st_build_waits_its_turn(image):
    template = Template().from_image(image, *LOGIN)
    build(template, "queued")
    waiting = template.set_start_cmd("sleep 40; exit 3", "sleep 20; false")
    builds = [Template.build_in_background(waiting, "queued", memory_mb=MEMORY_MIB) for _ in range(21)]

    def count(status):
        return len(Template.list_builds("queued", statuses=[status]).next_items())

    assert (count(TemplateBuildStatus.BUILDING), count(TemplateBuildStatus.WAITING)) == (20, 1)
    eventually(lambda: count(TemplateBuildStatus.ERROR) == 21, "every build to end", seconds=500)
    assert all("exited with 3" in Template.get_build_status(it).reason.message for it in builds)


@pytest.mark.full
def test_a_sandbox_reboots_even_if_its_templates_server_cannot_start(create, image):
    template = Template().from_image(image, *LOGIN).run_cmd("rmdir /code; : >/code", user="root")
    build(template.set_start_cmd("echo $PRIVATE; exec httpd -f -p 8000", "pgrep none || true"), "breakable")
    sandbox = create("breakable", envs={"PRIVATE": "not-for-the-log"})
    output(sandbox, "echo nameserver 192.0.2.1 >/etc/resolv.conf", user="root")
    sandbox.pause(mode="filesystem")
    sandbox.connect(request_timeout=300).files.remove("/bin/bash")
    sandbox.pause(mode="filesystem")
    assert sandbox.connect(request_timeout=300).files.read("/etc/resolv.conf") == "nameserver 192.0.2.1\n"
    assert "not-for-the-log" not in LOG.read_text()
