// A link to each part of the page that has something to show. The one in view is marked.

addEventListener("DOMContentLoaded", () => {
  const articles = [...document.querySelectorAll("article")];
  for (const article of articles) article.hidden = ![...article.children].some((child) => !child.hidden);
  const shown = articles.filter((article) => !article.hidden);
  const links = shown.map((article) =>
    Object.assign(document.createElement("a"), { href: `#${article.id}`, textContent: article.ariaLabel }),
  );
  const bar = document.querySelector("nav");
  bar.append(...links);

  function mark() {
    document.documentElement.style.scrollPaddingTop = `${bar.offsetHeight + 8}px`;
    const reached = shown.findLastIndex((article) => article.getBoundingClientRect().top < bar.offsetHeight + 24);
    links.forEach((link, index) => (link.ariaCurrent = index === Math.max(reached, 0) ? "true" : null));
  }
  addEventListener("scroll", mark, { passive: true });
  mark();
});
