// screenshot.js PAGE.html OUT.png [FRAGMENT [light|dark [WIDTH]]]
const { launch, open } = require("./browser");

(async () => {
  const [file, path, fragment, colorScheme, width] = process.argv.slice(2);
  const browser = await launch();
  const { page, problems } = await open(browser, file, { fragment, colorScheme, viewport: { width: Number(width ?? 1280), height: 700 } });
  await page.screenshot({ path, fullPage: true });
  await browser.close();
  if (problems.length > 0) throw new Error(problems.join("\n"));
})();
