// The page of `export -o x.html` in a real browser, against `report` and `why`. tests/live/page.rs runs this in a
// directory that has the recordings, with nsrecord on the PATH.
const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const { after, before, test } = require("node:test");
const { launch, open } = require("./browser");

const nsrecord = (args) => execSync(`nsrecord ${args}`, { encoding: "utf8", stdio: "pipe" });
let browser;
before(async () => (browser = await launch()));
after(() => browser.close());

function pageTest(name, recording, options, body) {
  test(name, async () => {
    nsrecord(`export ${recording}.bin -o ${recording}.html`);
    const { page, problems } = await open(browser, `${recording}.html`, options);
    page.setDefaultTimeout(10_000);
    await body(page);
    assert.deepEqual(problems, []);
    await page.close();
  });
}

const tableRows = (page) => page.$$eval("#table tbody tr", (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));
const frameNames = (page) => page.locator("#flame .frame").allTextContents();

/** Asserts that the table has the own cores that `report` gives for the same selection. */
async function assertTableIsReport(page, args) {
  const expected = JSON.parse(nsrecord(`report ${args} -s sym --json`)).events[0].rows;
  const shown = (await tableRows(page)).filter(([own]) => own !== "0.000");
  assert.deepEqual(
    shown.map(([own, , , name]) => `${name} ${own}`).sort(),
    expected.map((row) => `${row.sym ?? row.address} ${row.cores.toFixed(3)}`).sort(),
  );
}

/** Drags over the timeline, between two shares of its length. */
async function drag(page, from, to) {
  const plot = await page.locator("#timeline .grid").first().boundingBox();
  await page.mouse.move(plot.x + from * plot.width, plot.y - 20);
  await page.mouse.down();
  await page.mouse.move(plot.x + to * plot.width, plot.y - 20, { steps: 3 });
  await page.mouse.up();
}

pageTest("the table follows the range and the workload, and the address keeps them", "shop", {}, async (page) => {
  assert.match(await page.locator("header").textContent(), /node-1[^]*14:00:00 to 14:00:04 UTC/);
  assert.match(await page.locator("#notes").textContent(), /Lost 6 samples/);
  await assertTableIsReport(page, "shop.bin");
  await drag(page, 0.52, 0.72);
  await assertTableIsReport(page, "shop.bin --time 14:00:02,+1s");
  await page.locator("#legend").getByText("web").click();
  await page.reload();
  await assertTableIsReport(page, "shop.bin --time 14:00:02,+1s --container web");
  assert.deepEqual((await frameNames(page)).slice(0, 3), ["web", "main", "serve"]);
  await page.goBack();
  await page.waitForFunction(() => document.querySelector("#flame").textContent.includes("zip::deflate"));
});

pageTest("search, zoom, sorting, callers and callees", "shop", {}, async (page) => {
  await page.keyboard.press("/");
  await page.keyboard.type("SERVE");
  assert.match(await page.locator("#flame-status").textContent(), /45\.5% match/);
  assert.deepEqual(await page.locator(".frame.match").allTextContents(), ["serve"]);
  await page.locator("#search").fill("");
  await page.locator(".frame", { hasText: /^serve$/ }).click();
  assert.deepEqual(await frameNames(page), ["all", "web", "main", "serve", "parse", "write", "ksys_write"]);
  assert.deepEqual(await page.locator("#relatives li button").allTextContents(), ["main", "parse", "write"]);
  await page.locator("#table th").getByText("function").click();
  assert.equal((await tableRows(page))[0][3], "[incomplete]");
  // A function that calls itself counts once.
  assert.equal((await tableRows(page)).find((row) => row[3] === "walk")[2], "0.010");
});

pageTest("two ranges are compared", "shop", {}, async (page) => {
  await drag(page, 0.02, 0.22);
  await page.locator("#compare").click();
  await drag(page, 0.27, 0.47);
  const [first] = JSON.parse(nsrecord("diff -i shop.bin time=14:00:00 time=14:00:01 --json")).events[0].rows;
  const [change, base, now, , name] = (await tableRows(page))[0];
  assert.deepEqual([name, base, now], [first.sym, first.base_cores.toFixed(3), first.new_cores.toFixed(3)]);
  assert.match(change, /\+0\.050$/);
});

pageTest("all of it works by keyboard at 800 pixels, in the dark", "waits", { viewport: { width: 800, height: 700 }, colorScheme: "dark" }, async (page) => {
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 800);
  assert.equal(await page.evaluate(() => getComputedStyle(document.body).backgroundColor), "rgb(17, 21, 27)");
  const tabTo = async (id) => {
    for (let presses = 0; (await page.evaluate(() => document.activeElement.id)) !== id; presses++) {
      assert.ok(presses < 40, id);
      await page.keyboard.press("Tab");
    }
  };
  await tabTo("timeline");
  for (const key of ["ArrowRight", "ArrowRight", "Shift+ArrowRight"]) await page.keyboard.press(key);
  assert.match(page.url(), /#range=1-\d+$/);
  await page.keyboard.press("Escape");
  await tabTo("flame");
  for (const key of ["ArrowDown", "ArrowRight", "Enter"]) await page.keyboard.press(key);
  assert.match(page.url(), /#zoom=\d+$/);
  await page.keyboard.press("Escape");
  assert.match(page.url(), /#$/);
});

pageTest("findings, counters and waits", "waits", {}, async (page) => {
  const { findings } = JSON.parse(nsrecord("why waits.bin --json"));
  assert.equal(findings[0].kind, "oom_kill");
  const first = page.locator("#findings button").first();
  assert.ok((await first.textContent()).includes(findings[0].text));
  await first.click();
  assert.equal(await page.locator("#workload").inputValue(), findings[0].workload);
  assert.match(await page.locator("#timeline").textContent(), /throttled[^]*memory[^]*of 8 MiB[^]*OOM kill/);
  await page.locator("#timeline").press("Escape");
  await page.locator("#show-waits").click();
  assert.ok((await frameNames(page)).includes("[throttled]"));
});

pageTest("names stay text, and a wrong address is harmless", "markup", { fragment: "#range=9-x&zoom=99.a&function=-1&sort=no&workload=%" }, async (page) => {
  assert.equal((await tableRows(page))[0][3], "</script><img src=x onerror=alert(1)><!--\\x1b");
  assert.equal(await page.locator("img").count(), 0);
});
