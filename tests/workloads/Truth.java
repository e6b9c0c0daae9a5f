package shop;

import java.io.IOException;
import java.io.InputStream;
import java.lang.invoke.MethodHandles;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.concurrent.locks.LockSupport;
import java.util.zip.Deflater;

/**
 * Truth MODE SECONDS: prints when each of its methods ran, as {@code TID START END LEAF CALLER}.
 *
 * <p>The modes are {@code mix} (work of 10 us to 10 ms, and zlib), {@code io} (200 us of work, then
 * a sleep), and {@code churn}, which keeps loading, compiling and unloading classes.
 */
public final class Truth {
    private static final long WARM_UP_NS = 700_000_000L;
    static long state = 1;

    /** There are enough kinds that the compiler inlines none into its caller. */
    interface Leaf {
        long[] run();
    }

    private record Call(long[] times, String leaf, String caller) {}

    static final class Tiny implements Leaf {
        public long[] run() {
            long start = System.nanoTime(), value = state;
            for (int i = 0; i < 6_000; i++) value = value * 31 + (value >>> 7);
            state = value;
            return new long[] {start, System.nanoTime()};
        }
    }

    static final class Brief implements Leaf {
        public long[] run() {
            long start = System.nanoTime(), value = state;
            for (int i = 0; i < 60_000; i++) value = value * 33 + (value >>> 7);
            state = value;
            return new long[] {start, System.nanoTime()};
        }
    }

    static final class Pricing implements Leaf {
        public long[] run() {
            long start = System.nanoTime(), value = state;
            for (int i = 0; i < 6_000_000; i++) value = value * 35 + (value >>> 7);
            state = value;
            return new long[] {start, System.nanoTime()};
        }
    }

    static final class Compress implements Leaf {
        private final byte[] input = new byte[20_000];
        private final byte[] output = new byte[30_000];
        private final Deflater deflater = new Deflater();

        Compress() {
            new Random(1).nextBytes(input);
        }

        public long[] run() {
            long start = System.nanoTime();
            deflater.reset();
            deflater.setInput(input);
            deflater.finish();
            deflater.deflate(output);
            return new long[] {start, System.nanoTime()};
        }
    }

    static final class Rest implements Leaf {
        public long[] run() {
            long start = System.nanoTime();
            LockSupport.parkNanos(500_000);
            return new long[] {start, System.nanoTime()};
        }
    }

    private Truth() {}

    private static long[] left(Leaf leaf) {
        return leaf.run();
    }

    private static long[] right(Leaf leaf) {
        return leaf.run();
    }

    /** Returns a leaf of a new class with the code of {@code original}, which can be unloaded. */
    private static Leaf copyOf(String original) throws IOException, ReflectiveOperationException {
        try (InputStream file = Truth.class.getResourceAsStream("Truth$" + original + ".class")) {
            Class<?> copy = MethodHandles.lookup().defineHiddenClass(file.readAllBytes(), true).lookupClass();
            return (Leaf) copy.getDeclaredConstructor().newInstance();
        }
    }

    private static List<Leaf> round(String mode) throws IOException, ReflectiveOperationException {
        List<Leaf> leaves = new ArrayList<>();
        switch (mode) {
            case "io" -> Collections.addAll(leaves, new Brief(), new Tiny(), new Brief(), new Rest());
            case "churn" -> {
                for (String name : List.of("Tiny", "Brief", "Tiny", "Brief")) {
                    leaves.addAll(Collections.nCopies(60, copyOf(name)));
                }
                System.gc();
            }
            default -> {
                leaves.addAll(Collections.nCopies(100, new Tiny()));
                leaves.addAll(Collections.nCopies(60, new Brief()));
                leaves.addAll(Collections.nCopies(15, new Compress()));
                leaves.add(new Pricing());
            }
        }
        return leaves;
    }

    private static void nest(int depth, List<Leaf> leaves, List<Call> calls) {
        if (depth > 0) {
            nest(depth - 1, leaves, calls);
            return;
        }
        for (Leaf leaf : leaves) {
            boolean isLeft = calls.size() % 7 < 3;
            long[] times = isLeft ? left(leaf) : right(leaf);
            calls.add(new Call(times, leaf.getClass().getName(), isLeft ? "left" : "right"));
        }
    }

    public static void main(String[] args) throws IOException, ReflectiveOperationException {
        long since = System.nanoTime() + WARM_UP_NS;
        long until = since + (long) (Double.parseDouble(args[1]) * 1e9);
        List<Call> calls = new ArrayList<>();
        while (System.nanoTime() < until) nest(25, round(args[0]), calls);
        Path tid = Files.readSymbolicLink(Path.of("/proc/thread-self")).getFileName();
        StringBuilder lines = new StringBuilder();
        for (Call call : calls) {
            if (call.times[0] > since) {
                lines.append(tid).append(' ').append(call.times[0]).append(' ').append(call.times[1]);
                lines.append(' ').append(call.leaf.split("/")[0]).append(".run shop.Truth.");
                lines.append(call.caller).append('\n');
            }
        }
        System.out.print(lines);
    }
}
