// Opens a page in Chromium, and fails on any error in it and on any request that it makes.
const { execFileSync } = require("node:child_process");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

function launch() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-background-networking", "--disable-quic"] });
}

async function open(browser, file, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 1000 }, ...options });
  const problems = [];
  const url = pathToFileURL(file).href;
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || problems.push(request.url()));
  await page.goto(url + (options.fragment ?? ""));
  return { page, problems };
}

module.exports = { launch, open };
