// Runs code in one lasting JShell, inside this JVM. usage: java Kernel.java REQUESTS-FD EVENTS-FD
// A request is a line of words in base64: the code, and then NAME=VALUE to set a variable or NAME to unset it.

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.FileReader;
import java.io.IOException;
import java.io.PrintStream;
import java.lang.reflect.Field;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.regex.Pattern;
import jdk.jshell.DeclarationSnippet;
import jdk.jshell.Diag;
import jdk.jshell.EvalException;
import jdk.jshell.JShell;
import jdk.jshell.JShellException;
import jdk.jshell.Snippet;
import jdk.jshell.SnippetEvent;
import jdk.jshell.SourceCodeAnalysis.CompletionInfo;
import jdk.jshell.UnresolvedReferenceException;
import sun.misc.Signal;

public class Kernel {
    /** The packages that the jshell command imports too. */
    private static final List<String> IMPORTS = List.of(
        "io", "math", "net", "nio.file", "util", "util.concurrent", "util.function", "util.regex", "util.stream");
    private static final int MAX_FRAMES = 50;
    /** How JShell writes a string. */
    private static final Pattern LITERAL = Pattern.compile("\"(?:[^\"\\\\]++|\\\\[btnfr\"'\\\\0-7])*+\"");

    private final JShell shell = JShell.builder().executionEngine("local").build();
    private final PrintStream events;
    private volatile boolean isInterrupted;

    /** What ends a cell early. */
    private static class Failure extends Exception {
        final String name;
        final String traceback;

        Failure(String name, String value, String traceback) {
            super(value);
            this.name = name;
            this.traceback = traceback;
        }
    }

    private Kernel(PrintStream events) {
        this.events = events;
    }

    public static void main(String[] arguments) throws IOException, ReflectiveOperationException {
        Kernel kernel = new Kernel(new PrintStream(new FileOutputStream("/dev/fd/" + arguments[1]), true, UTF_8));
        Signal.handle(new Signal("INT"), signal -> kernel.interrupt());
        for (String name : IMPORTS) {
            kernel.shell.eval("import java." + name + ".*;");
        }
        BufferedReader requests = new BufferedReader(new FileReader("/dev/fd/" + arguments[0], UTF_8));
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            List<String> words = Arrays.stream(line.split(" ", -1)).map(Kernel::decode).toList();
            changeVariables(words.subList(1, words.size()));
            kernel.serve(words.get(0));
        }
        // A cell's threads would keep the JVM running.
        System.exit(0);
    }

    private static String decode(String word) {
        return new String(Base64.getDecoder().decode(word), UTF_8);
    }

    /** Java has no setenv, so this changes the map behind System.getenv's read-only view. */
    @SuppressWarnings("unchecked")
    private static void changeVariables(List<String> changes) throws ReflectiveOperationException {
        Field inner = System.getenv().getClass().getDeclaredField("m");
        inner.setAccessible(true);
        Map<String, String> variables = (Map<String, String>) inner.get(System.getenv());
        for (String change : changes) {
            String[] parts = change.split("=", 2);
            if (parts.length == 2) {
                variables.put(parts[0], parts[1]);
            } else {
                variables.remove(change);
            }
        }
    }

    private void interrupt() {
        isInterrupted = true;
        shell.stop();
    }

    private void serve(String code) {
        isInterrupted = false;
        String outcome = "";
        try {
            String text = run(code);
            if (text != null) {
                outcome = "{\"type\": \"result\", \"is_main_result\": true, \"text\": " + quote(text) + "}\n";
            }
        } catch (Failure failure) {
            outcome = "{\"type\": \"error\", \"name\": %s, \"value\": %s, \"traceback\": %s}\n"
                .formatted(quote(failure.name), quote(failure.getMessage()), quote(failure.traceback));
        }
        System.out.flush();
        System.err.flush();
        events.println(outcome + "{\"type\": \"end_of_execution\"}");
    }

    /** Runs a cell's snippets in turn. Returns the last one's value, or null if it has none. */
    private String run(String code) throws Failure {
        String text = null;
        String rest = code;
        while (!isInterrupted) {
            CompletionInfo next = shell.sourceCodeAnalysis().analyzeCompletion(rest);
            switch (next.completeness()) {
                case EMPTY -> {
                    return text;
                }
                case COMPLETE, COMPLETE_WITH_SEMI -> {
                    text = evaluate(next.source());
                    rest = next.remaining();
                }
                // The compiler says what is wrong with it.
                default -> {
                    return evaluate(rest);
                }
            }
        }
        throw new Failure("InterruptedException", "the cell was interrupted", "");
    }

    private String evaluate(String source) throws Failure {
        String text = null;
        for (SnippetEvent event : shell.eval(source)) {
            // The other events are about earlier snippets that depend on this one.
            if (event.causeSnippet() == null) {
                check(event);
                text = textOf(event);
            }
        }
        return text;
    }

    private void check(SnippetEvent event) throws Failure {
        Snippet snippet = event.snippet();
        if (event.status() == Snippet.Status.REJECTED) {
            String messages = shell.diagnostics(snippet)
                .filter(Diag::isError)
                .map(diagnostic -> diagnostic.getMessage(Locale.ROOT))
                .distinct()
                .collect(joining("\n"));
            throw new Failure("CompilationError", messages, snippet.source().strip() + "\n" + messages);
        }
        // A method or a class may name what a later snippet declares. Such a variable would silently get no value.
        if (snippet.kind() == Snippet.Kind.VAR && !event.status().isDefined()) {
            throw unresolved((DeclarationSnippet) snippet);
        }
        if (event.exception() instanceof UnresolvedReferenceException exception) {
            throw unresolved(exception.getSnippet());
        }
        if (event.exception() instanceof EvalException exception) {
            String name = exception.getExceptionClassName().replaceFirst(".*[.$]", "");
            throw new Failure(name, messageOf(exception), traceback(exception));
        }
    }

    private Failure unresolved(DeclarationSnippet snippet) {
        String missing = shell.unresolvedDependencies(snippet).collect(joining(", "));
        String message = snippet.name() + " needs what is not declared: " + missing;
        return new Failure("CompilationError", message, message);
    }

    /** JShell puts each class that a cell declares inside a class of its own. */
    private static String classOf(EvalException exception) {
        return exception.getExceptionClassName().replaceFirst("^REPL[.][$]JShell[$]\\w+[$]", "");
    }

    private static String messageOf(Throwable exception) {
        return exception.getMessage() == null ? "" : exception.getMessage();
    }

    private static String traceback(JShellException exception) {
        StringBuilder text = new StringBuilder();
        for (Throwable cause = exception; cause instanceof EvalException thrown; cause = cause.getCause()) {
            text.append(cause == exception ? "" : "Caused by: ");
            text.append(classOf(thrown) + ": " + messageOf(thrown) + "\n");
            Arrays.stream(thrown.getStackTrace())
                .limit(MAX_FRAMES)
                .forEach(frame -> text.append("\tat " + frame + "\n"));
        }
        return text.toString();
    }

    /** Only an expression has a value to show. As in the other languages, a string comes without its quotes. */
    private static String textOf(SnippetEvent event) {
        Snippet.SubKind kind = event.snippet().subKind();
        boolean isShown = kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND
            || kind == Snippet.SubKind.VAR_VALUE_SUBKIND
            || kind == Snippet.SubKind.OTHER_EXPRESSION_SUBKIND;
        String value = event.value();
        if (!isShown || value == null) {
            return null;
        }
        return LITERAL.matcher(value).matches() ? value.substring(1, value.length() - 1).translateEscapes() : value;
    }

    private static String quote(String text) {
        StringBuilder json = new StringBuilder("\"");
        for (char unit : text.toCharArray()) {
            if (unit < ' ' || unit == '"' || unit == '\\') {
                json.append("\\u%04x".formatted((int) unit));
            } else {
                json.append(unit);
            }
        }
        return json.append('"').toString();
    }
}
