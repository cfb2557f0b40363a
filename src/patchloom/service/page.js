// Names come from users, so they only ever enter the page as text nodes.
const element = (tag, className, ...children) => {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
};

function curve(values, threshold) {
  const drawn = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  // A score has no upper bound, so beyond the threshold it is squeezed.
  const scaled = value => threshold ? Math.asinh(2 * value / threshold) : value;
  const known = [...values.filter(value => value !== null), ...(threshold ? [0, 1.5 * threshold] : [])].map(scaled);
  const low = Math.min(...known), range = Math.max(...known) - low || 1;
  const height = value => 38 - 36 * (scaled(value) - low) / range;
  const step = 120 / Math.max(30, values.length - 1);
  const points = values.map((value, at) => value === null ? "" :
    `${at && values[at - 1] !== null ? "L" : "M"}${120 - step * (values.length - 1 - at)} ${height(value)}h0`);
  const picture = drawn("svg", {viewBox: "0 0 120 40", preserveAspectRatio: "none", "aria-hidden": "true"});
  if (threshold) picture.append(drawn("path", {class: "threshold", d: `M0 ${height(threshold)}H120`}));
  picture.append(drawn("path", {d: points.join("")}));
  return picture;
}

const duration = seconds =>
  seconds < 120 ? `${Math.round(seconds)} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
const moment = time => typeof time === "number" ? `at ${+time.toFixed(2)}` : String(time).replace("T", " ").replace(/\.\d+/, "");

function row(stream, threshold) {
  const now = stream.recent.at(-1), isOk = stream.state === "ok";
  const detail = stream.state === "silent" ? `for ${duration(stream.silent_for)}; last: ${stream.answer}` : isOk ? "" : stream.answer;
  const alarms = stream.alarms.slice(-2).reverse().map(alarm => element("div", "", `${moment(alarm.time)}: ${alarm.cause}`));
  if (stream.alarm_count > 2) alarms.push(element("div", "", `${stream.alarm_count} in all`));
  const waiting = isOk && ["starting", "warming up", "no data"].includes(stream.answer);
  return element("tr", waiting ? "" : stream.state,
    element("td", "", stream.name),
    element("td", "", element("span", "badge", isOk ? stream.answer : stream.state), element("div", "", detail)),
    element("td", "", curve(stream.recent, threshold)),
    element("td", "number", now == null ? "–" : String(+now.toPrecision(3))),
    element("td", "", ...(alarms.length ? alarms : ["none"])));
}

async function update() {
  const summary = document.getElementById("summary"), empty = document.getElementById("empty");
  try {
    const response = await fetch(new URL("streams", location.origin + location.pathname), {signal: AbortSignal.timeout(5000)});
    if (!response.ok) throw new Error(response.statusText);
    const {model, kind, streams, threshold, note} = await response.json();
    const count = state => streams.filter(stream => stream.state === state).length;
    document.getElementById("model").textContent = `${model} (${kind})`;
    document.title = `${count("alarm") ? `(${count("alarm")}) ` : ""}${model}`;
    summary.className = "";
    summary.textContent = note ? "" : `${streams.length} streams, ${count("alarm")} in alarm, ${count("silent")} silent.` +
      (threshold ? ` A score above ${+threshold.toPrecision(3)} (the dashed line) is an alarm.` : "");
    document.querySelector("tbody").replaceChildren(...streams.map(stream => row(stream, threshold)));
    document.querySelector("table").hidden = !(empty.hidden = streams.length > 0);
    empty.textContent = note ? `Send files to /predict. There are no streams: ${note}.` : "No rows have come yet. Send them to /streams/NAME.";
  } catch {
    summary.className = "lost";
    summary.textContent = "The service does not answer. What is shown is out of date.";
  }
  setTimeout(update, 1000);
}

update();
