// Unpacks the data, fills the charts in, and links to each chapter.

async function unpack(base64) {
  const binary = atob(base64), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function addNavigation() {
  const articles = [...document.querySelectorAll("article")], bar = document.querySelector("nav");
  // In a notebook's frame, a plain link to an anchor would load the notebook.
  const links = articles.map((article) => {
    const onclick = (event) => {
      event.preventDefault();
      Object.assign(article, { tabIndex: -1 }).focus({ preventScroll: true, focusVisible: false });
      scrollTo(0, article.offsetTop - bar.offsetHeight);
    };
    return make("a", { href: "#", onclick }, article.ariaLabel);
  });
  if (links.length > 1) bar.append(...links);

  function mark() {
    const reached = articles.findLastIndex((article) => article.getBoundingClientRect().top < bar.offsetHeight + 24);
    links.forEach((link, index) => (link.ariaCurrent = index === Math.max(reached, 0) ? "true" : null));
  }
  addEventListener("scroll", mark, { passive: true });
  mark();
}

addNavigation();
unpack(document.getElementById("data").textContent).then((data) => {
  const kinds = { lanes: LanesChart, points: PointsChart, grid: Grid }, sections = document.querySelectorAll(".chart");
  texts = data.texts;
  data.charts.forEach((chart, at) => new kinds[chart.kind](sections[at], chart).start());
  document.querySelector("main").ariaBusy = null;
});
