import javax.tools.ToolProvider;

/** Compile FILE SECONDS: runs javac on a file again and again. */
public final class Compile {
    private Compile() {}

    public static void main(String[] args) {
        long end = System.nanoTime() + Long.parseLong(args[1]) * 1_000_000_000L;
        while (System.nanoTime() < end) {
            ToolProvider.getSystemJavaCompiler().run(null, null, null, "-d", "compiled", args[0]);
        }
    }
}
