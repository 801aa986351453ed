// Pointing at a chart moves each run's dot, in all three charts, to its nearest round.
for (const card of document.querySelectorAll(".quality")) {
  const plots = [...card.querySelectorAll("svg")];
  const outputs = [...card.querySelectorAll("output")];

  const point = (plot, x) => outputs.forEach((output, run) => {
    const line = (svg) => svg.children[run].querySelector("polyline");
    const distances = Array.from(line(plot).points, (each) => Math.abs(each.x - x));
    if (!distances.length) return; // its time and bytes are withheld
    const nearest = distances.lastIndexOf(Math.min(...distances));
    output.textContent = output.dataset.readouts.split("|")[nearest];
    for (const each of plots.map(line).filter(({ points }) => points.length)) {
      const { x, y } = each.points[nearest];
      each.nextElementSibling.setAttribute("d", `M${x},${y}h0`);
    }
  });

  for (const plot of plots) {
    plot.onpointerdown = plot.onpointermove = (event) => {
      const { left, width } = plot.getBoundingClientRect();
      point(plot, (100 * (event.clientX - left)) / width);
    };
    plot.onmouseleave = () => point(plot, 100);
  }
}
