/** The view of each tile, by the name of its point in viewer.py. */
const TILE_VIEWS = {
  brain: { outlines: ["brain", "whole_tumor"] },
  tumor: { outlines: ["whole_tumor", "other_tumor", "noncorrespondence"], isRegistered: true, zoom: 1.5 },
  alignment: { outlines: [], isRegistered: true, overlay: "checkerboard" },
};

async function drawTile(tile, viewer) {
  const { series } = viewer;
  const { session, point: name, plane } = tile.dataset;
  const { points, other } = series.sessions[session];
  const contrast = viewer.form.querySelector("[name=contrast]").value;
  const view = { session: +session, plane, point: points[name], other, contrast, zoom: 1, gain: 1, ...TILE_VIEWS[name] };
  tile.addEventListener("click", () => {
    viewer.showPoint(view.point, { session, plane, zoom: 0, overlay: name === "alignment" ? "previous" : "none" });
    viewer.form.scrollIntoView();
    viewer.panes.focus({ preventScroll: true });
  });
  (await series.prepareDrawing(view))(tile);
  tile.querySelector(".position").textContent = series.formatPosition(view);
}

/** Every viewer is drawn before any tile. */
async function drawPage() {
  const viewers = [];
  for (const form of document.querySelectorAll(".viewer")) {
    const series = new Series(JSON.parse(form.querySelector("script").textContent), getComputedStyle(form));
    viewers.push(new Viewer(form, series));
    await viewers.at(-1).showPoint(series.start.point, { session: series.start.session });
  }
  for (const viewer of viewers) {
    const section = viewer.form.closest("article").querySelector(".inspection");
    for (const tile of section.querySelectorAll(".slice")) {
      await drawTile(tile, viewer);
      await new Promise((resolve) => setTimeout(resolve)); // keeps the page responsive
    }
    section.ariaBusy = false;
  }
}

drawPage();
