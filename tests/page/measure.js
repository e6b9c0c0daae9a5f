// measure.js PAGE.html: prints the milliseconds that it takes to open, and the median and the highest of a redraw.
const { launch, open } = require("./browser");

(async () => {
  const browser = await launch();
  const { page, problems } = await open(browser, process.argv[2]);
  const figures = await page.evaluate(async () => {
    const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    await painted();
    const opening = performance.now();
    const redraws = [];
    for (let round = 0; round < 30; round++) {
      const range = `range=${100 + round}-${330 - round}`;
      const start = performance.now();
      location.hash = [range, `${range}&base=0-100`, `${range}&search=${round}`][round % 3];
      await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
      await painted();
      redraws.push(performance.now() - start);
    }
    redraws.sort((a, b) => a - b);
    return [opening, redraws[15], redraws[29]].map(Math.round);
  });
  await browser.close();
  if (problems.length > 0) throw new Error(problems.join("\n"));
  console.log(figures.join(" "));
})();
