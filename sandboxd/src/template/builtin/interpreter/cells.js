// Turns a cell of TypeScript, or one with a module's syntax, into a script whose names later cells can use.
"use strict";
const { spawnSync } = require("node:child_process");
const Module = require("node:module");

// The inspector cannot run `import()`. This module of the context's folder does it for the cells.
const importer = new Module(`${process.cwd()}/cell.js`);
importer._compile("module.exports = (name, options) => import(name, options)", importer.id);
const IMPORT = "globalThis[Symbol.for('sandboxd.import')]";

/**
 * Like an import declaration, it fails if the module lacks one of `names`.
 * @param {string} name
 * @param {object | undefined} options
 * @param {string[]} names
 */
globalThis[Symbol.for("sandboxd.import")] = async (name, options, names = []) => {
  const loaded = await importer.exports(name, options);
  const missing = names.find((wanted) => !(wanted in loaded));
  if (missing) throw new SyntaxError(`the module '${name}' does not provide an export named '${missing}'`);
  return loaded;
};

/** @param {string} code */
function withoutTypes(code) {
  // An import that this cell does not use may be for the next.
  const settings = JSON.stringify({ compilerOptions: { preserveValueImports: true } });
  const options = ["--loader=ts", "--sourcefile=cell", "--log-level=error", `--tsconfig-raw=${settings}`];
  const done = spawnSync("esbuild", options, { input: code, encoding: "utf8", maxBuffer: Infinity });
  if (done.status !== 0) throw new SyntaxError(done.stderr?.trim() || `cannot run esbuild: ${done.error}`);
  return done.stdout;
}

/**
 * The declaration of variables that does what an import declaration does.
 * @param {import("acorn").ImportDeclaration} declaration
 * @param {string} language
 */
function asVariables({ source, specifiers }, language) {
  const nameOf = ({ imported }) => imported?.name ?? imported?.value ?? "default";
  const whole = specifiers.find(({ type }) => type === "ImportNamespaceSpecifier");
  const parts = specifiers.filter((specifier) => specifier !== whole);
  // In TypeScript, a name that the module lacks may be that of a type.
  const required = language === "typescript" ? [] : parts.map(nameOf);
  const loading = `await ${IMPORT}(${source.raw}, undefined, ${JSON.stringify(required)})`;
  const pattern = parts.map((part) => `${JSON.stringify(nameOf(part))}: ${part.local.name}`).join(", ");
  return `const ${whole ? `${whole.local.name} = ${loading}, ` : ""}{ ${pattern} } = ${loading};`;
}

/**
 * What to put in place of each piece of a module's syntax below `node`, in order.
 * @param {any} node
 * @param {string} language
 * @returns {Generator<{start: number, end: number, text: string}>}
 */
function* edits(node, language) {
  const { type, start, end, declaration } = node;
  if (type === "ImportDeclaration") {
    yield { start, end, text: asVariables(node, language) };
    return;
  }
  if (type === "ImportExpression") yield { start, end: start + "import".length, text: IMPORT };
  if (type === "ExportDefaultDeclaration" && !declaration.id) {
    // Without brackets, an object would be read as a block, and a function would need a name.
    yield { start, end: declaration.start, text: ";(" };
    yield { start: declaration.end, end, text: ");" };
  } else if (/^Export.*Declaration$/.test(type)) {
    // Every name of a cell is there for the next anyway.
    yield { start, end: declaration?.start ?? end, text: ";" };
  }
  for (const child of Object.values(node)) {
    if (typeof child === "object" && child !== null) yield* edits(child, language);
  }
}

/**
 * @param {string} code
 * @param {string} language
 */
function toScript(code, language) {
  const source = language === "typescript" ? withoutTypes(code) : code;
  if (!/\b(import|export)\b/.test(source)) return source;
  const options = { ecmaVersion: "latest", allowAwaitOutsideFunction: true, allowImportExportEverywhere: true };
  let tree;
  try {
    tree = require("acorn").parse(source, options);
  } catch {
    // Node reports what is wrong, and may know syntax that acorn does not.
    return source;
  }
  let script = "";
  let copied = 0;
  for (const { start, end, text } of [...edits(tree, language)].sort((a, b) => a.start - b.start)) {
    script += source.slice(copied, start) + text;
    copied = end;
  }
  return script + source.slice(copied);
}

module.exports = { toScript };
