// Burns for the milliseconds in its argument, in JIT code and in the runtime.

/** @param {number} seed @returns {number} */
function churn(seed) {
  let sum = 0;
  for (let turn = 0; turn < 200000; turn++) sum = (sum + Math.imul(turn, seed)) % 1000003;
  return sum;
}

/** @param {number} seed @returns {number} */
function shuffle(seed) {
  const rows = Array.from({ length: 300 }, (_, index) => ({ key: `k${(index * seed) % 997}`, index }));
  return JSON.parse(JSON.stringify(rows.sort((a, b) => (a.key < b.key ? -1 : 1)))).length;
}

const steps = [churn, shuffle];
for (let round = 0, end = Date.now() + Number(process.argv[2]); Date.now() < end; round++) steps[round % 2](round);
