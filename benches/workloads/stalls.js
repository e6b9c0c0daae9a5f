// stalls.js SECONDS: does what stalls.c does, 30 frames deep.
'use strict';

const offset = Number(process.hrtime.bigint()) / 1e6 - performance.now();
const lateOffset = Number(process.hrtime.bigint()) / 1e6 - performance.now();

function measure(seconds, depth) {
    if (depth > 0) return measure(seconds, depth - 1).slice();
    let last = performance.now();
    const [start, stalls] = [last + 1000, []];
    while (last < start + seconds * 1000) {
        const time = performance.now();
        if (last > start && time - last > 0.003) stalls.push([last, time]);
        last = time;
    }
    return stalls;
}

// The first use of a clock loads its code, which delays the reading.
const toMonotonic = (time) => (time + Math.max(offset, lateOffset)) / 1000;
console.log(measure(Number(process.argv[2]), 22).map((stall) => stall.map(toMonotonic).join(' ')).join('\n'));
