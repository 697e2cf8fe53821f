#!/usr/bin/env bash
# Lints all Python and JavaScript.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/sdk-tools.sh
. "$root/scripts/sdk-tools.sh"

cd "$root"
interpreter=sandboxd/src/template/builtin/interpreter
"$environments/python/bin/ruff" check --quiet --no-cache
"$environments/python/bin/ruff" format --quiet --no-cache --check "$interpreter" examples scripts tests
"$environments/python/bin/mypy" --cache-dir "$environments/mypy" --no-error-summary "$interpreter" {examples,scripts}/*.py
for file in "$tests"/{javascript,frameworks/programs}/*.mjs "$interpreter"/*.js; do
    node --check "$file"
done

console=sandboxd/console
settings=$tests/console/lint
linters=$environments/console-lint
provide console-lint "$(cat "$settings"/package{,-lock}.json)" install_javascript "$settings"
PATH=$linters/node_modules/.bin:$PATH
tsc --checkJs --strict --noEmit --project "$settings"
# ESLint looks for the packages that its configuration imports beside that file.
cp "$settings/eslint.config.js" "$linters"
eslint --config "$linters/eslint.config.js" "$console"
prettier --check --log-level warn --print-width 120 "$console"
