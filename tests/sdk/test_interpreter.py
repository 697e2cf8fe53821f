"""The code interpreter, through e2b-code-interpreter."""

import base64
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module")
def box(interpreter):
    with Sandbox.create(timeout=3600, envs={"FROM_CREATE": "yes"}) as box:
        yield box


def value(box, code, **options):
    execution = box.run_code(code, **options)
    assert not execution.error, execution.error
    return execution.text if execution.text is not None else "".join(execution.logs.stdout).strip()


DRAW = "import numpy, random, ssl; (random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex())"


def test_variables_last_across_calls_suspend_and_fork_and_generators_do_not(box):
    with Sandbox.create(timeout=3600) as own:
        first = own.run_code("import sys; x = 41; [name in sys.modules for name in ('pandas', 'matplotlib.pyplot')]")
        assert [context.language for context in own.list_code_contexts()] == ["python", "javascript"]
        assert (first.execution_count, first.results[0].json) == (1, [True, True])
        assert value(own, "x += 1; type(get_ipython().kernel).__name__") == "IPythonKernel"
        draws = [value(box, DRAW), value(own, DRAW)]
        own.pause()
        own.connect()
        assert value(own, "x") == "42"
        (child,) = own.fork(timeout=3600)
        with child:
            assert value(child, "x += 1; x") == "43"
            draws += [value(child, DRAW), value(own, DRAW)]
        assert value(own, "x") == "42"
    assert len({number for draw in draws for number in draw.split()}) == 12


def test_the_cells_that_the_template_rehearsed_with_leave_nothing_behind(box):
    code = "import os; [__name__, __spec__, os.getenv('REHEARSAL'), [cell for cell in In if cell.endswith('* 2')]]"
    assert box.run_code(code).results[0].json == ["__main__", None, None, []]


def test_output_streams_while_the_code_runs(box):
    code = "import os, sys, time\nprint('é\u2028', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)\n"
    execution = box.run_code(code + "print('late', file=sys.stderr)", on_stdout=lambda _: box.files.write("go", ""))
    assert ("".join(execution.logs.stdout), "".join(execution.logs.stderr)) == ("é\u2028\n", "late\n")


def test_a_table_comes_as_text_html_and_data(box):
    (table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1, None], 'b': ['x', 'y']})").results
    assert table.data == {"a": [1, None], "b": ["x", "y"]}
    assert "<table" in table.html
    assert "NaN" in table.text


def test_a_plot_comes_as_a_png(box):
    (plot,) = box.run_code("import matplotlib.pyplot as p; p.figure(figsize=(4, 2)); p.plot([1, 3]); p.show()").results
    png = base64.b64decode(plot.png)
    width, height = struct.unpack(">II", png[16:24])
    assert png.startswith(b"\x89PNG")
    assert 100 < height < width < 500


def charts(box, code):
    execution = box.run_code(f"import datetime, matplotlib.pyplot as p\n{code}\np.show()", timeout=300)
    assert not execution.error, execution.error
    assert not execution.logs.stderr
    return [result.chart for result in execution.results]


def test_a_line_comes_as_a_chart_with_its_dates_scales_and_gaps_and_in_any_script(box):
    code = """p.plot([datetime.datetime(2024, 1, day) for day in (1, 2, 3)], [1, float('nan'), 100], label='東京')
p.yscale('log'); p.ylabel('Rain (mm)'); p.title('서울')"""
    (line,) = charts(box, code)
    assert (line.type, line.title, line.x_scale, line.y_scale, line.y_unit) == ("line", "서울", "datetime", "log", "mm")
    (series,) = line.elements
    assert series.label == "東京"
    assert [(x[:10], y) for x, y in series.points] == [("2024-01-01", 1), ("2024-01-02", None), ("2024-01-03", 100)]


@pytest.mark.full
def test_several_kinds_of_chart_come_from_one_figure(box):
    code = """_, (a, b, c, d) = p.subplots(4)
a.scatter([1, 2], [3, 4]); b.bar(['x', 'y'], [5, 6]); c.pie([1, 3], labels=['x', 'y'])
d.boxplot([[1, 2, 3, 4, 50]])"""
    (figure,) = charts(box, code)
    scatter, bar, pie, boxes = figure.elements
    assert scatter.elements[0].points == [(1, 3), (2, 4)]
    assert [(it.label, it.value) for it in bar.elements] == [("x", 5), ("y", 6)]
    assert [it.angle for it in pie.elements] == [90, 270]
    assert (boxes.elements[0].median, boxes.elements[0].outliers) == (3, [50])


DAYS = "[datetime.date(2024, 1, day) for day in (1, 2)]"
TABLE = "pandas.DataFrame({'n': [1, 2, 1, 2], 'x': list('abab'), 'y': [1, 2, 3, 4], 'kind': list('uuvv')})"
# Each has a cell, and what its chart holds: the type, the scale of x if it has one, and the elements.
PLOTS = {
    "time series": (
        "pandas.Series([1, 2], pandas.date_range('2024-01-01', periods=2), name='s').plot()",
        ("line", "datetime", [["s", [["2024-01-01T00:00:00", 1], ["2024-01-02T00:00:00", 2]]]]),
    ),
    "irregular time series": (
        "pandas.Series([1, 2], pandas.to_datetime(['2024-01-01', '2024-03-09'])).plot()",
        ("line", "datetime", [["Line 0", [["2024-01-01T00:00:00", 1], ["2024-03-09T00:00:00", 2]]]]),
    ),
    "level line beside a rule": (
        "p.plot(['a', 'b'], [5, 5]); p.axhline(2)",
        ("line", "categorical", [["Line 0", [["a", 5], ["b", 5]]]]),
    ),
    "line with no ticks": ("p.plot([3]); p.xticks([])", ("line", "linear", [["Line 0", [[0, 3]]]])),
    "error bars": ("p.errorbar([1], [2], yerr=1, capsize=2)", ("line", "linear", [["Line 0", [[1, 2]]]])),
    "seaborn's lines": (
        f"import seaborn; seaborn.lineplot({TABLE}, x='n', y='y', hue='kind')",
        ("line", "linear", [["u", [[1, 1], [2, 2]]], ["v", [[1, 3], [2, 4]]]]),
    ),
    "seaborn's bars": (
        f"import seaborn; seaborn.barplot({TABLE}, x='x', y='y', hue='kind')",
        ("bar", None, [["a", "u", 1], ["b", "u", 2], ["a", "v", 3], ["b", "v", 4]]),
    ),
    "points on dates": (
        f"p.scatter({DAYS}, [1, 2])",
        ("scatter", "datetime", [["Group 0", [["2024-01-01T00:00:00+00:00", 1], ["2024-01-02T00:00:00+00:00", 2]]]]),
    ),
    "points with a trend and a colour bar": (
        "p.scatter(['a'], [2], c=[1], label='s'); p.plot([0, 1], [2, 3]); p.colorbar()",
        ("scatter", "categorical", [["s", [["a", 2]]]]),
    ),
    "bars on dates": (
        f"p.bar({DAYS}, [1, 2], label='s')",
        ("bar", None, [["2024-01-01T00:00:00+00:00", "s", 1], ["2024-01-02T00:00:00+00:00", "s", 2]]),
    ),
    "bars on large numbers": ("p.barh([1234567], [3])", ("bar", None, [["1234567", "Group 0", 3]])),
    "pie with a shadow": (
        "p.pie([1, 2], labels=['a', 'b'], shadow=True)",
        ("pie", None, [["a", 120, 1], ["b", 240, 1]]),
    ),
    "box with no caps": (
        "p.boxplot([1, 2, 3, 4, 50], showcaps=False)",
        ("box_and_whisker", None, [["1", 1, 2, 3, 4, 4, [50]]]),
    ),
    "grid with an empty cell": ("p.subplots(2)[1][0].plot([3])", ("line", "linear", [["Line 0", [[0, 3]]]])),
    "line in 3D": ("p.subplot(projection='3d').plot([1, 2], [3, 4], [5, 6])", ("unknown", None, [])),
}


@pytest.mark.parametrize(
    "name", [name if name == "time series" else pytest.param(name, marks=pytest.mark.full) for name in PLOTS]
)
def test_a_chart_holds_the_data_that_was_plotted(box, name):
    code, expected = PLOTS[name]
    (chart,) = charts(box, f"import pandas; {code}")
    elements = [list(element.values()) for element in chart.to_dict()["elements"]]
    assert (chart.type, getattr(chart, "x_scale", None), elements) == expected


@pytest.mark.parametrize("action", ["save('dot.png')", "save(pathlib.Path('dot.png'))", "show()"])
def test_an_image_that_is_saved_or_shown_is_a_result(box, action):
    (image,) = box.run_code(f"import pathlib, PIL.Image; PIL.Image.new('RGB', (3, 2)).{action};").results
    assert struct.unpack(">II", base64.b64decode(image.png)[16:24]) == (3, 2)


@pytest.mark.full
@pytest.mark.timeout(1200, func_only=True)
def test_the_libraries_that_analysts_assume_are_there(box):
    code = """import bs4, pandas, plotly.express, requests, scipy.stats, seaborn, sklearn.linear_model, sympy
pandas.DataFrame({'a': [7]}).to_excel('sheet.xlsx'); print(pandas.read_excel('sheet.xlsx').a[0])"""
    assert value(box, code, timeout=1100) == "7"


def test_typescript_keeps_its_imports_for_later_cells(box):
    first = (
        "import os, { type CpuInfo, UserInfo, arch as kind } from 'node:os'; export const twice = (n: number) => n * 2"
    )
    value(box, first, language="ts")
    second = "const { sep } = await import('node:path'); `${os.type()} ${kind()} ${sep} ${twice(21 as number)}`"
    assert value(box, second, language="ts") == "Linux x64 / 42"
    assert box.run_code("let x: = 1", language="ts").error.name == "SyntaxError"


def test_javascript_imports_modules_from_its_folder(box):
    box.files.write("own.mjs", "export default 40; export const two = 2")
    code = "import forty, * as own from './own.mjs'\nexport { own }; forty + own.two"
    assert value(box, code, language="js") == "42"
    assert value(box, "export default { a: 1, b: 2 }", language="js") == "{ a: 1, b: 2 }"
    assert "export named 'three'" in box.run_code("import { three } from './own.mjs'", language="js").error.value


def test_an_error_has_its_traceback(box):
    error = box.run_code("def divide():\n    return 1 / 0\ndivide()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback


@pytest.mark.parametrize(
    ("language", "assign", "show", "variable", "forever", "failing"),
    [
        ("python", "kept = 7", "kept", "import os; os.getenv('{}', '')", "while True: pass", "nothing"),
        ("javascript", "let kept = await 7", "kept", "process.env.{} ?? ''", "while (true) {}", "nothing"),
        ("bash", "declare kept=7", "echo $kept", "echo ${}", "while :; do sleep 9; done", "nothing"),
    ],
    ids=["python", "javascript", "bash"],
)
def test_each_language_keeps_its_state_through_errors_and_interrupts(
    box, language, assign, show, variable, forever, failing
):
    value(box, assign, language=language)
    assert value(box, variable.format("FROM_CREATE"), language=language) == "yes"
    assert value(box, variable.format("ONCE"), language=language, envs={"ONCE": "a 'b'"}) == "a 'b'"
    assert value(box, variable.format("ONCE"), language=language) == ""
    assert box.run_code(failing, language=language).error
    with pytest.raises(TimeoutException):
        box.run_code(forever, language=language, timeout=3)
    assert value(box, show, language=language) == "7"


def test_contexts_are_apart_and_can_be_restarted_and_removed(box):
    context = box.create_code_context(cwd="/tmp/own", language="bash")
    assert value(box, "mine=1; pwd", context=context) == "/tmp/own"
    assert (value(box, "echo $mine", context=context), value(box, "echo $mine", language="bash")) == ("1", "")
    assert context.id in [it.id for it in box.list_code_contexts()]
    box.restart_code_context(context)
    assert value(box, "echo $mine", context=context) == ""
    assert box.run_code("exit 3", context=context).error.name == "KernelDied"
    assert value(box, "echo back", context=context) == "back"
    box.remove_code_context(context)
    with pytest.raises(SandboxException, match="not found"):
        box.run_code("true", context=context)


@pytest.mark.full
def test_a_second_python_context_has_its_own_variables(box):
    value(box, "only_here = 1")
    assert box.run_code("only_here", context=box.create_code_context()).error.name == "NameError"


def test_the_kernels_are_killed_for_memory_before_the_server(box):
    scores = "cat /proc/$PPID/oom_score_adj /proc/$$/oom_score_adj"
    assert value(box, scores, language="bash").split() == ["-900", "0"]
    assert value(box, "print(open('/proc/self/oom_score_adj').read())") == "0"


@pytest.mark.full
@pytest.mark.timeout(2400, func_only=True)
def test_the_server_outlives_cells_that_use_up_the_memory(interpreter):
    with Sandbox.create(timeout=3600) as own:
        hog = "hoard = []\nwhile True: hoard.append(b'x' * (1 << 24))"
        assert own.run_code(hog, timeout=900).error.name == "KernelDied"
        # Each of these processes is smaller than the server.
        crowd = "for _ in {1..130}; do perl -e '$x = 1; $x x= 8 << 20; sleep' & done; wait -n; pkill perl"
        own.run_code(crowd, language="bash", timeout=900)
        assert value(own, "echo alive", language="bash", timeout=300) == "alive"


@pytest.mark.parametrize(
    ("language", "advice"), [("r", "code-interpreter-full"), ("java", "code-interpreter-full"), ("cobol", "python")]
)
def test_another_language_is_refused_with_what_to_use(box, language, advice):
    with pytest.raises(SandboxException, match=f"501 .*does not offer '{language}'.*{advice}"):
        box.run_code("1", language=language)


def test_calls_are_served_while_others_run(box):
    contexts = [box.create_code_context(language="bash") for _ in range(4)]
    meet = "mkdir -p met; touch met/$$; until [ $(ls met | wc -l) = 4 ]; do sleep 0.2; done; echo met"
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda context: value(box, meet, context=context), contexts)) == ["met"] * 4
    for context in contexts:
        box.remove_code_context(context)


@pytest.mark.parametrize(
    ("request_text", "status"),
    [
        ("nonsense\r\n\r\n", "400"),
        ("POST /contexts HTTP/1.1\r\nContent-Length: 1\r\n\r\n{", "400"),
        ("POST /contexts HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n", "413"),
        ("GET /health HTTP/1.1\r\nA: ".ljust(128 << 10, "a"), "431"),
        ("GET /health HTTP/1.1\r\ntransfer-encoding: Chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n", "200"),
    ],
    ids=["no request", "no JSON", "large body", "large head", "chunks"],
)
def test_a_request_gets_the_status_that_fits_it(box, request_text, status):
    code = f"""import socket
with socket.create_connection(('127.0.0.1', 49999)) as own:
    own.sendall({request_text.encode()!r}); print(own.recv(12)[-3:].decode())"""
    assert value(box, code) == status


def test_running_code_needs_the_sandboxs_token(server, box):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for path in ["/execute", "//execute", "/contexts/../execute"]:
        answer = server.request("POST", server.url + path, headers=headers, json={"code": "print('r' + 'an')"})
        assert answer.status_code in (401, 404), answer.text
