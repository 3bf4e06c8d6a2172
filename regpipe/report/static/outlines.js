const MASK_THRESHOLD = 127.5;

/** The SVG path around a mask, by marching squares. `levels` are those of a square of `size` pixels. */
function traceOutline(levels, size) {
  let path = "";
  for (let y = 0; y < size - 1; y++) {
    for (let x = 0; x < size - 1; x++) {
      const pixel = y * size + x;
      const insideCount = (levels[pixel] > MASK_THRESHOLD) + (levels[pixel + 1] > MASK_THRESHOLD)
        + (levels[pixel + size] > MASK_THRESHOLD) + (levels[pixel + size + 1] > MASK_THRESHOLD);
      if (insideCount % 4 === 0) continue;
      const corners = [[x, y], [x + 1, y], [x + 1, y + 1], [x, y + 1]];
      let command = "M";
      corners.forEach((from, side) => {
        const to = corners[(side + 1) % 4];
        const [start, end] = [from, to].map(([column, row]) => levels[row * size + column] - MASK_THRESHOLD);
        if (start > 0 === end > 0) return;
        path += command + from.map((origin, axis) => (origin + 0.5 + (start / (start - end)) * (to[axis] - origin)).toFixed(2));
        command = command === "M" ? "L" : "M";
      });
    }
  }
  return path;
}

/** Replace the outlines in `svg`. `masks` are pairs of a CSS class and the levels of a square of `size` pixels. */
function drawOutlines(svg, masks, size) {
  svg.setAttribute("viewBox", `0 0 ${size} ${size}`);
  svg.replaceChildren();
  for (const [cssClass, levels] of masks) {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("class", cssClass);
    path.setAttribute("d", traceOutline(levels, size));
    svg.append(path);
  }
}
