"""R and Java in `code-interpreter-full`, through e2b-code-interpreter. Java starts slowly, so all share one sandbox."""

import base64
import struct

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from harness import MOCK_NAME
from test_other_sdks import run_javascript

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800, func_only=True)]


@pytest.fixture(scope="module")
def box():
    # With a rule, the gateway shows its own certificate for the mock.
    network = {"rules": {MOCK_NAME: [{"transform": {"headers": {"X-Added": "by-the-gateway"}}}]}}
    options = {"timeout": 3600, "request_timeout": 1800, "envs": {"FROM_CREATE": "yes"}, "network": network}
    with Sandbox.create("code-interpreter-full", **options) as box:
        yield box


def run(box, language, code, **options):
    return box.run_code(code, language=language, timeout=1200, **options)


def value(box, language, code, **options):
    execution = run(box, language, code, **options)
    assert not execution.error, execution.error
    return execution.text


def size_of(result):
    png = base64.b64decode(result.png, validate=True)
    assert png.startswith(b"\x89PNG")
    return struct.unpack(">II", png[16:24])


def test_r_gives_its_output_in_lines_and_its_last_value_as_the_result(box):
    execution = run(box, "r", 'x <- 6\r\n1:3; message("東京"); warning("late"); x * 7')
    assert (execution.logs.stdout, execution.text) == (["[1] 1 2 3\n"], "[1] 42")
    assert "".join(execution.logs.stderr) == "東京\nWarning: late\n"
    (table,) = run(box, "r", "data.frame(x)").results
    assert "<table" in table.html


def test_r_keeps_its_state_through_errors_and_interrupts(box):
    value(box, "r", "kept <- 7; fail <- function() stop('no')")
    error = run(box, "r", "fail()").error
    assert (error.name, error.value, error.traceback.splitlines()[1]) == ("simpleError", "no", "fail()")
    assert "unexpected" in run(box, "r", "1 +* 2").error.value
    assert "odd" in run(box, "r", "closeAllConnections(); stop(simpleCondition('odd'))").error.value
    with pytest.raises(TimeoutException):
        box.run_code("repeat {}", language="r", timeout=3)
    assert value(box, "r", "kept") == "[1] 7"


def test_r_sees_the_sandboxs_variables_and_those_of_one_call(box):
    code = "paste(Sys.getenv(c('FROM_CREATE', 'ONCE')), collapse = '/')"
    assert value(box, "r", code, envs={"ONCE": "é b"}) == '[1] "yes/é b"'
    assert value(box, "r", code) == '[1] "yes/"'


def test_each_plot_of_r_is_a_png_unless_the_cell_has_its_own_device(box):
    code = "png('own.png', 200, 300); plot(1); invisible(dev.off()); plot(1:3); hist(1:3)"
    assert [size_of(plot) for plot in run(box, "r", code).results] == [(840, 840)] * 2
    (shown,) = run(box, "r", "IRdisplay::display_png(file = 'own.png')").results
    assert size_of(shown) == (200, 300)


def test_ggplot2_draws_what_dplyr_gives_it(box):
    code = """options(repr.plot.width = 3, repr.plot.height = 2); library(ggplot2)
ggplot(dplyr::filter(cars, speed < 9), aes(speed, dist)) + geom_point()"""
    execution = run(box, "r", code)
    assert not execution.error, execution.error
    assert [size_of(plot) for plot in execution.results] == [(360, 240)]


def test_r_is_reseeded_in_a_fork(box):
    value(box, "r", "set.seed(1); inherited <- 5")
    (child,) = box.fork(timeout=3600, request_timeout=900)
    with child:
        assert value(child, "r", "inherited") == "[1] 5"
        assert value(child, "r", "runif(1)") != "[1] 0.2655087"
    assert value(box, "r", "runif(1)") == "[1] 0.2655087"


def test_java_gives_its_output_and_its_last_value_as_the_result(box):
    code = """record Pair(int a, String b) {}
System.out.println("東京"); System.err.print("late");
List.of(new Pair(6 * 7, "x")) // The last expression needs no semicolon."""
    execution = run(box, "java", code)
    assert (execution.error, execution.text) == (None, "[Pair[a=42, b=x]]")
    assert ("".join(execution.logs.stdout), "".join(execution.logs.stderr)) == ("東京\n", "late")


def test_java_keeps_its_state_through_errors_and_interrupts(box):
    assert value(box, "java", "int kept = 7;") is None
    error = run(box, "java", "kept / 0; kept = 8;").error
    assert (error.name, error.value) == ("ArithmeticException", "/ by zero")
    error = run(box, "java", 'int wrong = "a";').error
    assert (error.name, error.value.split(":")[0]) == ("CompilationError", "incompatible types")
    with pytest.raises(TimeoutException):
        box.run_code("while (true) {}", language="java", timeout=10)
    assert value(box, "java", "kept") == "7"


def test_java_sees_the_sandboxs_variables_and_those_of_one_call(box):
    code = 'System.getenv("FROM_CREATE") + "/" + System.getenv("ONCE")'
    assert value(box, "java", code, envs={"ONCE": 'é "b"\n'}) == 'yes/é "b"\n'
    assert value(box, "java", code) == "yes/null"


def test_java_trusts_the_gateway(server, box):
    code = f'new String(URI.create("https://{MOCK_NAME}:{server.mock_port}/").toURL().openStream().readAllBytes())'
    assert b"by-the-gateway" in bytes.fromhex(value(box, "java", code))


def test_the_javascript_sdk_runs_r_and_java(box, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_ID", box.sandbox_id)
    assert run_javascript("interpreter-full.test.mjs", tmp_path) == 0


@pytest.mark.parametrize(
    ("language", "code", "text"),
    [
        ("r", "mine <- getwd(); mine", '[1] "/tmp/own"'),
        ("java", 'var mine = new File("").getAbsolutePath(); mine', "/tmp/own"),
    ],
    ids=["r", "java"],
)
def test_a_context_has_its_own_folder_and_names_until_it_is_restarted(box, language, code, text):
    context = box.create_code_context(cwd="/tmp/own", language=language)
    assert value(box, None, code, context=context) == text
    assert "mine" in run(box, language, "mine").error.value
    box.restart_code_context(context)
    assert "mine" in run(box, None, "mine", context=context).error.value
    box.remove_code_context(context)
