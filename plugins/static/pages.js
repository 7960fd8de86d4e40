// Follows Airflow's theme and time zone, keeps a page current, and sends its changes.
"use strict";

const airflow = window.frameElement ? parent.document : null;
const THEME = { back: "bg", text: "fg", muted: "fg-muted", brand: "brand-solid" };

function followTheme() {
  const root = document.documentElement;
  const isDark = airflow
    ? airflow.documentElement.classList.contains("dark")
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.classList.toggle("dark", isDark);
  if (!airflow) return;
  const theirs = parent.getComputedStyle(airflow.body);
  for (const [ours, token] of Object.entries(THEME)) {
    root.style.setProperty(`--${ours}`, theirs.getPropertyValue(`--chakra-colors-${token}`));
  }
  root.style.fontFamily = theirs.fontFamily;
}

function showTimes(within) {
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  // Sweden writes dates as ISO 8601 does, and as Airflow shows them.
  const format = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "medium", timeZone });
  for (const element of within.querySelectorAll("[data-time]")) {
    element.textContent = (element.dataset.before ?? "") + format.format(1000 * element.dataset.time);
  }
}

// Each part of <main> has an id. One is replaced only if the server's text of it has changed.
const served = new Map();
const address = new URL(location.href);
let latest = 0;
let timer;

function isInUse(part) {
  const isTyping = part.contains(document.activeElement) && document.activeElement.matches("select, input:not([type=checkbox])");
  return isTyping || (!getSelection().isCollapsed && getSelection().containsNode(part, true));
}

function replace(part, fresh) {
  const scrollers = (each) => [each, ...each.querySelectorAll(".wide, .short")];
  const places = scrollers(part).map((each) => [each.scrollLeft, each.scrollTop]);
  const isAtEnd = part.id === "log" && part.scrollTop + part.clientHeight >= part.scrollHeight - 4;
  const ticked = [...part.querySelectorAll("input:checked")].map((box) => box.value);
  part.replaceWith(fresh);
  for (const box of fresh.querySelectorAll("[type=checkbox]")) box.checked = ticked.includes(box.value);
  scrollers(fresh).forEach((each, index) => each.scrollTo(...(places[index] ?? [0, 0])));
  if (isAtEnd) fresh.scrollTop = fresh.scrollHeight;
}

function adopt(main) {
  for (const part of main.children) served.set(part.id, part.outerHTML);
  showTimes(main);
  const log = main.querySelector("#log");
  log?.scrollTo(0, log.scrollHeight);
}

function update(next, isForced) {
  const main = document.querySelector("main");
  const idsOf = (each) => [...each.children].map((part) => part.id).join();
  if (idsOf(main) !== idsOf(next)) {
    main.replaceWith(next);
    return adopt(next);
  }
  main.dataset.refresh = next.dataset.refresh;
  for (const fresh of [...next.children]) {
    const part = document.getElementById(fresh.id);
    if (served.get(fresh.id) === fresh.outerHTML || (isInUse(part) && !isForced)) continue;
    served.set(fresh.id, fresh.outerHTML);
    showTimes(fresh);
    replace(part, fresh);
  }
}

async function refresh(isForced) {
  const turn = ++latest;
  let trouble = "";
  if (isForced || !document.hidden) {
    try {
      const answer = await fetch(address);
      const next = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
      if (turn !== latest) return;
      if (answer.ok) update(next, isForced);
      else trouble = next.querySelector(".message").textContent;
    } catch {
      trouble = "Airflow does not answer.";
    }
  }
  const isNews = trouble && !document.getElementById("problem");
  Object.assign(document.getElementById("behind"), { hidden: !isNews, textContent: `This page is out of date. ${trouble}` });
  refreshLater();
}

function refreshLater() {
  const seconds = Number(document.querySelector("main").dataset.refresh);
  clearTimeout(timer);
  if (seconds) timer = setTimeout(refresh, 1000 * seconds);
}

// Airflow's frame does not allow confirm().
function ask(question, label) {
  const dialog = document.querySelector("dialog");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = label;
  dialog.returnValue = "no";
  dialog.onclick = (event) => event.target.value && dialog.close(event.target.value);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function say(message, isGood) {
  const said = document.getElementById("said");
  Object.assign(said, { hidden: false, textContent: message, className: `notice ${isGood ? "succeeded" : "failed"}` });
  clearTimeout(said.timer);
  said.timer = setTimeout(() => (said.hidden = true), isGood ? 6000 : 15000);
}

async function change(form) {
  const body = new URLSearchParams(new FormData(form));
  const { question } = form.dataset;
  if (question && !(await ask(question, form.querySelector("button").textContent))) return;
  try {
    const answer = await fetch(form.action, { method: "POST", body, headers: { "Starloom-Page": "1" } });
    say((await answer.json()).message, answer.ok);
    if (answer.ok) form.reset();
  } catch {
    say("Airflow did not answer, so this may not have been done.", false);
  }
  refresh(true);
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method === "post") {
    event.preventDefault();
    change(form);
  } else if ("inPlace" in form.dataset) {
    event.preventDefault();
    for (const [name, value] of new FormData(form)) address.searchParams.set(name, value);
    refresh(true);
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("select") && target.form.method === "get") target.form.requestSubmit();
});

// Airflow's own pages, and ours when this is a task's tab, take the whole window.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a:not([download])");
  if (!airflow || !link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const before = "airflow" in link.dataset ? "" : document.body.dataset.outside;
  if (before === undefined) return;
  event.preventDefault();
  Object.assign(airflow.createElement("a"), { href: before + link.getAttribute("href") }).click();
});

document.addEventListener("DOMContentLoaded", () => {
  adopt(document.querySelector("main"));
  refreshLater();
});

followTheme();
if (airflow) new MutationObserver(followTheme).observe(airflow.documentElement, { attributeFilter: ["class"] });
