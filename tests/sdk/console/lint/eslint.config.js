import js from "@eslint/js";

// The content security policy refuses these too, but only once the line runs.
const MARKUP_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "srcdoc", "cssText"];

export default [
  js.configs.recommended,
  {
    rules: {
      curly: ["error", "multi-line"],
      eqeqeq: "error",
      "no-eval": "error",
      "no-new-func": "error",
      "no-restricted-properties": [
        "error",
        ...MARKUP_SINKS.map((property) => ({ property, message: "Build elements with `h`, so that text stays text." })),
      ],
      "no-shadow": "error",
      // tsc knows the browser's globals, and checks this.
      "no-undef": "off",
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
