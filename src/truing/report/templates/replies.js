// Filters each list of replies. It only hides rows, so without it the page shows them all.
for (const list of document.querySelectorAll(".all-replies")) {
  const controls = list.querySelector(".filter");
  const [search, choice, shown] = controls.children;
  const rows = [...list.querySelectorAll("tbody tr")];
  const without = (row, tag) => {
    const copy = row.querySelector(".reply").cloneNode(true);
    copy.querySelectorAll(tag).forEach((part) => part.remove());
    return copy.textContent;
  };
  const textOf = (row) => [row.querySelector(".prompt").textContent, without(row, "ins"), without(row, "del")];
  let texts;
  const update = () => {
    texts ??= rows.map((row) => textOf(row).join("\n").toLowerCase());
    const wanted = search.value.trim().toLowerCase();
    rows.forEach((row, at) => {
      const tags = [...row.querySelectorAll(".tag")].map((tag) => tag.textContent);
      row.hidden = !texts[at].includes(wanted) || (choice.value !== "" && !tags.includes(choice.value));
    });
    shown.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  controls.addEventListener("input", update);
  controls.hidden = false;
}
