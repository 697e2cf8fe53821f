"""Analyses a table in the code interpreter, and saves its chart.

usage: data_analysis.py CHART.png, after `eval "$(sandboxd env)"`
"""

import base64
import sys
from pathlib import Path

from e2b_code_interpreter import Sandbox

SALES = "month,region,units\n1,north,12\n1,south,7\n2,north,15\n2,south,11\n3,north,14\n3,south,19\n"

with Sandbox.create() as sandbox:
    sandbox.files.write("sales.csv", SALES)
    sandbox.run_code("import pandas; sales = pandas.read_csv('sales.csv')")
    totals = sandbox.run_code("sales.groupby('region', as_index=False).units.sum()")
    print(totals.results[0].data)
    chart = sandbox.run_code("sales.pivot(index='month', columns='region', values='units').plot.bar(title='Units');")
    Path(sys.argv[1]).write_bytes(base64.b64decode(chart.results[0].png or ""))
