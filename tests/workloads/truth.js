// truth.js MODE SECONDS: prints when each of its functions ran, as `TID START END LEAF CALLER`.
// The modes are `mix` (work of 10 us to 10 ms, and zlib), `io` (200 us of work, then a sleep), and
// `garbage`, in which the collector keeps moving the closures that run.
'use strict';
const fs = require('fs');
const zlib = require('zlib');

const now = process.hrtime.bigint;
const data = require('crypto').randomBytes(20000);
const neverSet = new Int32Array(new SharedArrayBuffer(4));
const WARM_UP_NS = 500000000n;
let state = 1;
let kept = [];

function tiny() {
    const start = now();
    for (let i = 0; i < 4000; i++) state = (state * 31 + i) | 0;
    return [start, now()];
}

function short() {
    const start = now();
    for (let i = 0; i < 40000; i++) state = (state * 33 + i) | 0;
    return [start, now()];
}

const medium = () => {
    const start = now();
    for (let i = 0; i < 400000; i++) state = (state * 35 + i) | 0;
    return [start, now()];
};

const feed = {
    buildFeed() {
        const start = now();
        for (let i = 0; i < 4000000; i++) state = (state * 37 + i) | 0;
        return [start, now()];
    },
};

function compress() {
    const start = now();
    zlib.deflateSync(data);
    return [start, now()];
}

function rest() {
    const start = now();
    Atomics.wait(neverSet, 0, 0, 0.5);
    return [start, now()];
}

function newClosures() {
    const litter = () => {
        const start = now();
        for (let i = 0; i < 5000; i++) kept[(state++ >>> 0) % 50000] = { i, text: `item ${i}` };
        return [start, now()];
    };
    const replace = () => {
        const start = now();
        kept = kept.map((item) => ({ ...item }));
        return [start, now()];
    };
    return [...Array(20).fill(litter), replace];
}

function left(leaf) {
    return leaf();
}

function right(leaf) {
    return leaf();
}

const rounds = {
    mix: () => [[tiny, 200], [short, 40], [medium, 6], [feed.buildFeed, 1], [compress, 6]]
        .flatMap(([leaf, count]) => Array(count).fill(leaf)),
    io: () => [short, short, rest],
    garbage: newClosures,
};

const calls = [];
function nest(depth, leaves) {
    if (depth > 0) return nest(depth - 1, leaves) + 1;
    for (const leaf of leaves) {
        const caller = calls.length % 7 < 3 ? left : right;
        calls.push([caller(leaf), leaf.name, caller.name]);
    }
    return 0;
}

const since = now() + WARM_UP_NS;
const until = since + BigInt(Math.round(Number(process.argv[3]) * 1e9));
while (now() < until) nest(25, rounds[process.argv[2]]());
const tid = fs.readlinkSync('/proc/thread-self').split('/').pop();
const lines = calls.filter(([[start]]) => start > since)
    .map(([[start, end], leaf, caller]) => `${tid} ${start} ${end} ${leaf} ${caller}\n`);
process.stdout.write(lines.join(''));
