const SLICE_PIXELS = 256;
const CHECKER_PIXELS = 28;
const SIGNED_ZERO = 128;

// Axes 0, 1 and 2 run superior, anterior and right, and to the image's top or left: the radiological convention.
const PLANES = {
  axial: { normal: 0, vertical: 1, horizontal: 2, edges: "RLAP", sides: ["below", "above"] },
  coronal: { normal: 1, vertical: 0, horizontal: 2, edges: "RLSI", sides: ["behind", "in front of"] },
  sagittal: { normal: 2, vertical: 0, horizontal: 1, edges: "APSI", sides: ["left of", "right of"] },
};

/**
 * Draws any slice of the data from viewer.py. A view has a `session` index, a `plane`, a `point`, a `zoom`, a `contrast`,
 * a `gain`, the names of its `outlines`, an `overlay`, the index of the `other` session that the overlay compares with,
 * and `isRegistered`: whether the deformation is applied.
 */
class Series {
  constructor(data, style) {
    Object.assign(this, data);
    this.layers = new Map();
    const parseColor = (name) => style.getPropertyValue(`--${name}`).match(/\w\w/g).map((pair) => parseInt(pair, 16));
    this.colormaps = {
      jacobian: { colors: ["contracted", "enlarged"].map(parseColor), getOpacity: (magnitude) => 0.85 * magnitude },
      infiltration: { colors: ["regression", "infiltration"].map(parseColor), getOpacity: (magnitude) => 0.55 * (magnitude > 0.5) },
    };
  }

  getWidthMm({ plane, zoom }) {
    return Math.max(this.shape[PLANES[plane].vertical], this.shape[PLANES[plane].horizontal]) / zoom;
  }

  formatPosition({ plane, point }) {
    const { normal, sides } = PLANES[plane];
    const offsetMm = point[normal] - Math.floor(this.shape[normal] / 2);
    return offsetMm ? `${Math.abs(offsetMm)} mm ${sides[+(offsetMm > 0)]} the center` : "At the center";
  }

  /** A function that draws the view in a figure, once its layers are decoded. */
  async prepareDrawing(view) {
    const session = this.sessions[view.session];
    const meanPoints = this.listPoints(view);
    const transformPoints = (index) => (view.isRegistered ? this.displacePoints(this.sessions[index], meanPoints) : meanPoints);
    const points = await transformPoints(view.session);
    let levels = await this.sample(session.images[view.contrast], points);
    if (["subtraction", "checkerboard"].includes(view.overlay)) {
      const other = await this.sample(this.sessions[view.other].images[view.contrast], await transformPoints(view.other));
      const brain = await this.sample(session.masks.brain, points);
      levels = other && levels?.map(view.overlay === "subtraction"
        ? (level, pixel) => (brain[pixel] > MASK_THRESHOLD ? SIGNED_ZERO + view.gain * (level - other[pixel]) : 0)
        : (level, pixel) => (isOddSquare(pixel) ? level : 0.85 * other[pixel])); // dimmed, or good alignment would hide the squares
    } else {
      levels = levels?.map((level) => view.gain * level);
    }
    const map = view.isRegistered && (await this.sample(session.maps[view.overlay], meanPoints));
    const image = paintImage(levels, map, this.colormaps[view.overlay]);

    const masks = [];
    for (const name of view.outlines) {
      if (session.masks[name]) masks.push([name, await this.sample(session.masks[name], points)]);
      const tumor = name === "other_tumor" && view.other !== view.session && this.sessions[view.other].masks.whole_tumor;
      if (tumor) masks.unshift([name, await this.sample(tumor, await transformPoints(view.other))]);
    }
    return (figure) => {
      Object.assign(figure.querySelector("canvas"), { width: SLICE_PIXELS, height: SLICE_PIXELS }).getContext("2d").putImageData(image, 0, 0);
      drawOutlines(figure.querySelector("svg"), masks, SLICE_PIXELS);
      figure.querySelectorAll(".edge").forEach((edge, index) => (edge.textContent = PLANES[view.plane].edges[index]));
      figure.querySelector(".missing").hidden = Boolean(levels);
    };
  }

  /** The coordinates of each pixel. Zooming keeps `view.point` at its position on the screen. */
  listPoints(view) {
    const { normal, vertical, horizontal } = PLANES[view.plane];
    const stepMm = this.getWidthMm(view) / SLICE_PIXELS;
    const [top, left] = [vertical, horizontal].map((axis) => {
      const center = view.point[axis] + ((this.shape[axis] - 1) / 2 - view.point[axis]) / view.zoom;
      return center + (stepMm * (SLICE_PIXELS - 1)) / 2;
    });
    const points = this.shape.map(() => new Float32Array(SLICE_PIXELS ** 2));
    points[normal].fill(view.point[normal]);
    for (let pixel = 0; pixel < SLICE_PIXELS ** 2; pixel++) {
      points[vertical][pixel] = top - stepMm * Math.floor(pixel / SLICE_PIXELS);
      points[horizontal][pixel] = left - stepMm * (pixel % SLICE_PIXELS);
    }
    return points;
  }

  displacePoints({ field, fieldStepMm }, points) {
    return Promise.all(field.map(async (layer, axis) => {
      const levels = await this.sample(layer, points);
      for (let pixel = 0; pixel < levels.length; pixel++) levels[pixel] = points[axis][pixel] + fieldStepMm * (levels[pixel] - SIGNED_ZERO);
      return levels;
    }));
  }

  /** Undefined for a layer that the session lacks. */
  async sample(layer, points) {
    if (!layer) return;
    if (!this.layers.has(layer)) this.layers.set(layer, decodeLayer(layer));
    return sampleLayer(await this.layers.get(layer), points);
  }
}

function isOddSquare(pixel) {
  return (Math.floor(pixel / SLICE_PIXELS / CHECKER_PIXELS) + Math.floor((pixel % SLICE_PIXELS) / CHECKER_PIXELS)) % 2;
}

/** Gray `levels`, blended with one color where the signed `map` is negative, and another where it is positive. */
function paintImage(levels, map, colormap) {
  const image = new ImageData(SLICE_PIXELS, SLICE_PIXELS);
  const { data } = image;
  for (let pixel = 0; pixel < (levels?.length ?? 0); pixel++) {
    const gray = Math.min(levels[pixel], 255);
    const value = map ? (map[pixel] - SIGNED_ZERO) / 127 : 0;
    const opacity = value && colormap.getOpacity(Math.abs(value));
    for (let channel = 0; channel < 3; channel++) {
      data[4 * pixel + channel] = opacity ? gray + opacity * (colormap.colors[+(value > 0)][channel] - gray) : gray;
    }
    data[4 * pixel + 3] = 255;
  }
  return image;
}
