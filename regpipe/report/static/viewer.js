const FLIP_INTERVAL_MS = 700;
const WHEEL_STEP_PIXELS = 40;
const MIN_DRAG_PIXELS = 4;
const PAN_STEP_PIXELS = 40;

/** The interactive view of a `Series`. Its state is `point` and the form's controls. */
class Viewer {
  constructor(form, series) {
    this.form = form;
    this.series = series;
    this.controls = form.elements;
    this.panes = form.querySelector(".panes");
    this.drawCount = 0;
    this.addKeyListener();
    this.addMouseListeners();
    form.addEventListener("input", (event) => this.handleInput(event.target.name));
    form.addEventListener("submit", (event) => event.preventDefault());
  }

  get view() {
    const { session, plane, zoom, contrast, gain, overlay, outlines } = this.controls;
    const isStepwise = overlay.value === "previous";
    const checkedOutlines = [...this.form.querySelectorAll("[name=outline]:checked")].map((input) => input.value);
    return {
      session: +session.value,
      plane: plane.value,
      point: [...this.point],
      zoom: 2 ** zoom.value,
      contrast: contrast.value,
      gain: 2 ** gain.value,
      outlines: outlines.checked ? checkedOutlines : [],
      overlay: isStepwise ? "subtraction" : overlay.value,
      other: isStepwise ? Math.max(session.value - 1, 0) : this.series.reference,
    };
  }

  /** Go to `point`, and set each control that `values` names. */
  showPoint(point, values) {
    this.point = [...point];
    for (const [name, value] of Object.entries(values)) this.controls[name].value = value;
    return this.draw();
  }

  addKeyListener() {
    const keys = {
      ArrowUp: () => this.stepRange("slice", 1),
      ArrowDown: () => this.stepRange("slice", -1),
      PageUp: () => this.stepRange("slice", 10),
      PageDown: () => this.stepRange("slice", -10),
      ArrowRight: () => this.cycleChoice("session", 1),
      ArrowLeft: () => this.cycleChoice("session", -1),
      "+": () => this.stepRange("zoom", 1),
      "=": () => this.stepRange("zoom", 1),
      "-": () => this.stepRange("zoom", -1),
      p: () => this.cycleChoice("plane", 1),
      c: () => this.cycleChoice("contrast", 1),
      o: () => this.cycleChoice("overlay", 1),
      t: () => this.controls.outlines.click(),
      " ": () => this.controls.play.click(),
    };
    const panSteps = { ArrowUp: [0, 1], ArrowDown: [0, -1], ArrowLeft: [1, 0], ArrowRight: [-1, 0] };
    this.form.addEventListener("keydown", (event) => {
      const action = keys[event.key] ?? keys[event.key.toLowerCase()];
      const isForControl = event.target !== this.panes && !/^\S$/.test(event.key); // reached with the Tab key
      if (!action || isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (event.shiftKey && panSteps[event.key]) this.pan(...panSteps[event.key].map((step) => step * PAN_STEP_PIXELS));
      else action();
    });
  }

  addMouseListeners() {
    const { form, panes } = this;
    // A control that was clicked must not keep the keys. A label focuses its control after the click's listeners.
    form.addEventListener("click", (event) => event.detail && setTimeout(() => panes.focus({ preventScroll: true })));

    let draggedPixels = 0;
    panes.addEventListener("pointerdown", (event) => {
      draggedPixels = 0;
      panes.setPointerCapture(event.pointerId);
    });
    panes.addEventListener("pointermove", (event) => {
      if (!event.buttons) return;
      draggedPixels += Math.hypot(event.movementX, event.movementY);
      this.pan(event.movementX, event.movementY);
    });
    panes.addEventListener("click", () => draggedPixels < MIN_DRAG_PIXELS && this.cycleChoice("session", 1));

    let scrolledPixels = 0; // a touchpad sends many small deltas
    panes.addEventListener("wheel", (event) => {
      if (!event.shiftKey && !event.ctrlKey) return; // the page scrolls
      event.preventDefault();
      scrolledPixels += event.deltaY || event.deltaX; // some systems turn Shift and wheel into a horizontal scroll
      if (Math.abs(scrolledPixels) < WHEEL_STEP_PIXELS) return;
      this.stepRange(event.ctrlKey ? "zoom" : "slice", -Math.sign(scrolledPixels));
      scrolledPixels = 0;
    });
  }

  /** Move the zoomed image right and down, by pixels of the screen. */
  pan(rightPixels, downPixels) {
    const { view } = this;
    if (view.zoom === 1) return;
    const { vertical, horizontal } = PLANES[view.plane];
    const mmPerPixel = this.series.getWidthMm(view) / this.panes.querySelector("canvas").clientWidth / (1 - 1 / view.zoom);
    for (const [axis, pixels] of [[horizontal, rightPixels], [vertical, downPixels]]) {
      this.point[axis] = Math.min(Math.max(this.point[axis] + pixels * mmPerPixel, 0), this.series.shape[axis] - 1);
    }
    this.draw();
  }

  stepRange(name, step) {
    this.controls[name].stepUp(step);
    this.handleInput(name);
  }

  cycleChoice(name, step) {
    const choices = [...this.form.querySelectorAll(`[name=${name}]`)];
    choices.at((choices.findIndex((choice) => choice.checked) + step) % choices.length).checked = true;
    this.handleInput(name);
  }

  handleInput(name) {
    const { plane, slice, play } = this.controls;
    if (name === "slice") {
      this.point[PLANES[plane.value].normal] = +slice.value;
    } else if (name === "play") {
      clearInterval(this.timer);
      if (play.checked) this.timer = setInterval(() => this.cycleChoice("session", 1), FLIP_INTERVAL_MS);
    }
    this.draw();
  }

  /** Labels change only together with their images, which may have to be decoded first. */
  async draw() {
    const drawId = ++this.drawCount;
    const { form, series, controls } = this;
    const { normal } = PLANES[controls.plane.value];
    controls.slice.max = series.shape[normal] - 1;
    controls.slice.value = this.point[normal] = Math.round(this.point[normal]);
    const { view } = this;
    form.ariaBusy = true;
    const drawings = await Promise.all([false, true].map((isRegistered) => series.prepareDrawing({ ...view, isRegistered })));
    if (drawId !== this.drawCount) return;

    const { label, maps } = series.sessions[view.session];
    this.panes.querySelectorAll(".slice").forEach((figure, index) => {
      drawings[index](figure);
      figure.querySelector("output").value = label;
    });
    this.panes.classList.toggle("zoomed", view.zoom > 1);
    controls.position.value = series.formatPosition(view);
    for (const name of form.querySelectorAll(".other-label")) name.textContent = series.sessions[view.other].label;
    const legends = [view.overlay];
    if (view.session === view.other && view.overlay !== "none") legends.push("reference");
    else if (view.overlay === "infiltration" && !maps.infiltration) legends.push("unmeasured");
    for (const legend of form.querySelectorAll("[data-legend]")) legend.hidden = !legends.includes(legend.dataset.legend);
    form.ariaBusy = false;
  }
}
