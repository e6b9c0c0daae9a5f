#!/bin/bash
# load.sh python|node|gcc|gzip: one part of the mixed load. It runs until it is killed.
case $1 in
python) exec /usr/bin/python3 -c '
import json, re
rows = [{"id": n, "name": "item-%d" % n, "tags": [n % 7, str(n)]} for n in range(3000)]
while True:
    text = json.dumps(rows)
    sorted(json.loads(text), key=lambda row: row["name"])
    sum(int(digits) % 13 for digits in re.findall(r"\d+", text))' ;;
node) exec node -e '
const rows = Array.from({length: 3000}, (_, n) => ({id: n, name: "item-" + n, tags: [n % 7, String(n)]}));
for (;;) {
    const text = JSON.stringify(rows);
    JSON.parse(text).sort((a, b) => (a.name < b.name ? -1 : 1));
    text.match(/\d+/g).reduce((sum, digits) => sum + (digits % 13), 0);
}' ;;
gcc) while gcc -pipe -O2 -S -o /dev/null "$(dirname "$0")/../tests/workloads/workload.c"; do :; done ;;
gzip) while gzip -c "$(realpath /usr/bin/python3)" >/dev/null; do :; done ;;
esac
