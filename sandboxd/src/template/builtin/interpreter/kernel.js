// Runs code in one lasting Node process, as its console would. usage: kernel.js LANGUAGE REQUESTS-FD EVENTS-FD
"use strict";
const fs = require("node:fs");
const { Session } = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const { toScript } = require("./cells.js");

const language = process.argv[2];
const [requests, events] = process.argv.slice(3).map(Number);
const session = new Session();
session.connect();
const post = util.promisify(session.post).bind(session);
const slot = Symbol.for("sandboxd");
globalThis.require = createRequire(`${process.cwd()}/`);

let interrupt = () => {};
process.on("SIGINT", () => interrupt());
process.on("uncaughtException", (error) => console.error(error));

/** @param {object} event */
function emit(event) {
  fs.writeFileSync(events, `${JSON.stringify(event)}\n`);
}

/**
 * The value that the inspector has only described.
 * @param {import("node:inspector").Runtime.RemoteObject} remote
 */
async function valueOf({ objectId, value, unserializableValue }) {
  const { result: global } = await post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" });
  await post("Runtime.callFunctionOn", {
    objectId: global.objectId,
    functionDeclaration: "function (value) { this[Symbol.for('sandboxd')] = value }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return [globalThis[slot]];
}

/** @param {string} expression */
async function evaluate(expression) {
  // Only a script that vm runs can be broken off in a loop.
  globalThis[slot] = () => post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
  const answer = await vm.runInThisContext("globalThis[Symbol.for('sandboxd')]()", { breakOnSigint: true });
  const [value] = await valueOf(answer.exceptionDetails?.exception ?? answer.result);
  if (answer.exceptionDetails) throw value;
  return value;
}

async function main() {
  for await (const line of readline.createInterface({ input: new net.Socket({ fd: requests, writable: false }) })) {
    const { code, changes } = JSON.parse(line);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null) delete process.env[name];
      else process.env[name] = value;
    }
    const interrupted = new Promise((_, reject) => (interrupt = () => reject(new Error("interrupted"))));
    try {
      const value = await Promise.race([evaluate(toScript(code, language)), interrupted]);
      const text = typeof value === "string" ? value : util.inspect(value);
      if (value !== undefined) emit({ type: "result", is_main_result: true, text });
    } catch (error) {
      const [name, value] = [error?.name ?? "Error", error?.message ?? util.inspect(error)].map(String);
      emit({ type: "error", name, value, traceback: String(error?.stack ?? "") });
    }
    await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((done) => stream.write("", done))));
    emit({ type: "end_of_execution" });
  }
}

main();
