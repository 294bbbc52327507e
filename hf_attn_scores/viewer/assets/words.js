"use strict";
// What every page needs to show text. All text reaches a page through textContent, so none is ever read as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number) => number.toLocaleString("en");
const SPECIAL = /^\s*(<\|?\/?[\w ]+\|?>|\[[A-Z]+\d*\])$/;

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

// A line runs as most of its words do, since its first may be a name or a special token. It is null with no words.
function directionOf(line) {
  const words = line.replace(/<\|?\/?\w+\|?>|\[[A-Z]+\d*\]/g, " ").match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const votes = words.map((word) => (/^[\u0590-\u08ff\ufb1d-\ufefc]/.test(word) ? 1 : -1));
  return votes.length ? ((votes.reduce((a, b) => a + b) || votes[0]) > 0 ? "rtl" : "ltr") : null;
}

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}
