//! The README's chart: a panel of bars for each of a few rows, each to its own scale and from zero.

use super::report::{Line, round};
use super::rows::{Column, Row};

const ROWS: [Row; 8] = [
    Row::RunBridge,
    Row::StartContainer,
    Row::StartMany,
    Row::DeleteMany,
    Row::PodMemory,
    Row::IdleMemory,
    Row::ColdInit,
    Row::ColdPods,
];
const PANEL: (usize, usize) = (420, 108);
const LONGEST_BAR: f64 = 240.0;
const STYLE: &str = "text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 } \
                     .note { font-size: 11px; fill: #59636e } rect { fill: #afb8c1 } .belay { fill: #0969da } \
                     .page { fill: #fff }";

pub fn draw(lines: &[Line], caption: &str) -> String {
    let lines: Vec<&Line> = lines.iter().filter(|line| ROWS.contains(&line.row)).collect();
    let width = 2 * PANEL.0 + 16;
    let height = lines.len().div_ceil(2) * PANEL.1 + 40;
    let place = |(index, line): (usize, &&Line)| {
        let x = 16 + index % 2 * PANEL.0;
        let y = 12 + index / 2 * PANEL.1;
        format!("<g transform=\"translate({x} {y})\">\n{}</g>\n", panel(line))
    };
    let panels: String = lines.iter().enumerate().map(place).collect();
    let baseline = height - 14;
    let caption = caption.replace('&', "&amp;").replace('<', "&lt;");
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img">
<title>Time and memory of belay and other runtimes; shorter is better</title>
<style>{STYLE}</style>
<rect class="page" width="{width}" height="{height}" rx="6"/>
{panels}<text class="note" x="16" y="{baseline}">Medians; shorter is better. {caption}</text>
</svg>
"#
    )
}

fn panel(line: &Line) -> String {
    let bars: Vec<_> = line.figures.iter().filter(|(column, _)| **column != Column::Floor).collect();
    let largest = bars.iter().map(|(_, figure)| figure.median).fold(f64::MIN_POSITIVE, f64::max);
    let mut svg = format!("<text class=\"title\" y=\"14\">{}</text>\n", line.title);
    for (index, (column, figure)) in bars.into_iter().enumerate() {
        let top = 26 + index * 22;
        let length = (figure.median / largest * LONGEST_BAR).max(1.0);
        let baseline = top + 12;
        let end = 86.0 + length;
        let value = round(figure.median);
        let unit = line.unit;
        let class = if *column == Column::Belay { " class=\"belay\"" } else { "" };
        svg += &format!(
            "<text y=\"{baseline}\">{column}</text><rect{class} x=\"80\" y=\"{top}\" width=\"{length:.1}\" height=\"16\" \
             rx=\"2\"/><text x=\"{end:.1}\" y=\"{baseline}\">{value} {unit}</text>\n"
        );
    }
    svg
}
