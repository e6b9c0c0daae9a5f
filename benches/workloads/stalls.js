// stalls.js SECONDS: does what stalls.c does, 30 frames deep.
'use strict';

function measure(seconds, depth) {
    if (depth > 0) return measure(seconds, depth - 1) + 0;
    let last = performance.now();
    let lost = 0;
    const start = last + 1000;
    while (last < start + seconds * 1000) {
        const time = performance.now();
        if (last > start && time - last > 0.005 && time - last < 1) lost += time - last;
        last = time;
    }
    return lost / 1000 / seconds;
}

console.log(measure(Number(process.argv[2]), 22));
