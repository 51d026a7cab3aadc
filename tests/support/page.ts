import { expect, onTestFinished } from "vitest";
import { serve } from "../../dist/api/index.js";
import { openPage } from "./chromium.js";

/** Opens the page of `serve` until the test ends. The test fails if the page logs an error. */
export async function openServedPage(browser, models, query = "", options = {}) {
  const site = await serve(models, options);
  const { page, errors } = await openPage(browser, site.url + query);
  onTestFinished(async () => {
    await page.close();
    await site.close();
    expect(errors).toEqual([]);
  });
  return page;
}

export async function readResultJson(page, panelSelector = ".panel") {
  const panel = page.locator(panelSelector);
  await page.locator(`${panelSelector} summary:visible, .failed`).first().waitFor();
  expect(await page.locator(".failed .status").allTextContents()).toEqual([]);
  await panel
    .locator("details")
    .evaluate((details) => Object.assign(details, { open: true }).dispatchEvent(new Event("toggle")));
  return JSON.parse(await panel.locator("pre").textContent());
}
