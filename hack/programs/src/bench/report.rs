//! Medians, ratios and verdicts.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rows::{Column, Row, Samples, Spec, Target};

#[derive(Clone, Copy, Serialize)]
pub struct Figure {
    pub median: f64,
    p99: f64,
    samples: usize,
}

impl Figure {
    fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        let samples = values.len();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(samples - 1) / 2].midpoint(sorted[samples / 2]);
        Self { median, p99: sorted[(samples * 99).div_ceil(100) - 1], samples }
    }
}

#[derive(Serialize)]
pub struct Line {
    pub row: Row,
    pub title: &'static str,
    pub unit: &'static str,
    pub figures: BTreeMap<Column, Figure>,
    /// belay's median over each other column's.
    ratios: BTreeMap<Column, f64>,
    targets: Vec<Target>,
    /// `None` if the row has no target, or none is missed and one lacks a column.
    met: Option<bool>,
}

pub fn lines(samples: &Samples) -> Vec<Line> {
    samples.0.iter().map(|(row, columns)| Line::new(*row, columns)).collect()
}

impl Line {
    fn new(row: Row, columns: &BTreeMap<Column, Vec<f64>>) -> Self {
        let Spec { title, unit, targets } = row.spec();
        let figures: BTreeMap<_, _> = columns.iter().map(|(column, values)| (*column, Figure::of(values))).collect();
        let belay = figures.get(&Column::Belay).map(|figure| figure.median);
        let others = figures.iter().filter(|(column, _)| **column != Column::Belay);
        let ratios: BTreeMap<_, _> =
            others.filter_map(|(column, figure)| Some((*column, belay? / figure.median))).collect();
        let judge = |target: &Target| ratios.get(&target.column).map(|ratio| *ratio <= target.factor);
        let verdicts: Vec<_> = targets.iter().map(judge).collect();
        let is_missed = verdicts.contains(&Some(false));
        let met = (is_missed || !(verdicts.is_empty() || verdicts.contains(&None))).then_some(!is_missed);
        Self { row, title, unit, figures, ratios, targets, met }
    }

    fn cells(&self, columns: &[Column]) -> Vec<String> {
        let figure = |column| match self.figures.get(column) {
            // With few samples, p99 would only be the largest.
            Some(Figure { median, p99, samples: 100.. }) => format!("{} ({})", round(*median), round(*p99)),
            Some(figure) => round(figure.median),
            None => String::new(),
        };
        let ratio = |column: &Column| self.ratios.get(column).map_or("?".into(), |ratio| round(*ratio));
        let target = |Target { factor, column }: &Target| format!("{column} {} ≤ {}", ratio(column), round(*factor));
        let targets: Vec<_> = self.targets.iter().map(target).collect();
        let verdict = match self.met {
            Some(true) => "met",
            Some(false) => "MISSED",
            None if targets.is_empty() => "",
            None => "not judged",
        };
        let samples = self.figures.values().map(|figure| figure.samples).min().unwrap_or(0);
        let title = format!("{}, {}", self.title, self.unit);
        let rest = [samples.to_string(), targets.join(", "), verdict.into()];
        [title].into_iter().chain(columns.iter().map(figure)).chain(rest).collect()
    }
}

/// To about three digits.
pub fn round(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1].iter().position(|least| value.abs() >= *least).unwrap_or(3);
    format!("{value:.decimals$}")
}

/// Markdown that is also easy to read as it is.
pub fn tables(lines: &[Line]) -> String {
    use Column::{Belay, BelayAtHundred, Containerd, ContainerdWithRanges, Crio, Floor};
    let table = |has: fn(Row) -> bool, titles: &[&str], columns: &[Column]| {
        let heading = titles.iter().chain(&["Samples", "belay's ratio and target", ""]).map(|&title| title.to_owned());
        let body = lines.iter().filter(|line| has(line.row)).map(|line| line.cells(columns));
        align(&[heading.collect()].into_iter().chain(body).collect::<Vec<_>>())
    };
    let is_general = |row: Row| !row.is_large_pull() && !row.is_growth();
    table(is_general, &["Median (p99)", "Floor", "belay", "CRI-O", "containerd"], &[Floor, Belay, Crio, Containerd])
        + &table(
            Row::is_large_pull,
            &["Large pulls", "curl", "belay", "containerd", "with its ranges"],
            &[Floor, Belay, Containerd, ContainerdWithRanges],
        )
        + &table(Row::is_growth, &["belay's growth", "100 pods", "1,000 pods"], &[BelayAtHundred, Belay])
}

/// Nothing, if there is only a heading.
fn align(rows: &[Vec<String>]) -> String {
    let [heading, body @ ..] = rows else { return String::new() };
    let width = |index: usize| rows.iter().map(|row| row[index].chars().count()).fold(3, usize::max);
    let rule: Vec<String> = (0..heading.len()).map(|index| "-".repeat(width(index))).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(index, cell)| format!("| {cell:0$} ", width(index)));
        cells.collect::<String>() + "|\n"
    };
    if body.is_empty() {
        String::new()
    } else {
        [heading, &rule].into_iter().chain(body).map(line).collect::<String>() + "\n"
    }
}

#[test]
fn a_row_is_met_only_if_every_target_was_measured_and_met() {
    let met = |columns: &[(Column, f64)]| {
        Line::new(Row::StartMany, &columns.iter().map(|(column, value)| (*column, vec![*value])).collect()).met
    };
    assert_eq!(met(&[(Column::Belay, 1.0), (Column::Crio, 1.6), (Column::Containerd, 1.6)]), Some(true));
    assert_eq!(met(&[(Column::Belay, 1.0), (Column::Crio, 1.6), (Column::Containerd, 1.5)]), Some(false));
    assert_eq!(met(&[(Column::Belay, 1.0), (Column::Crio, 1.6)]), None);
    assert_eq!(met(&[(Column::Belay, 1.0), (Column::Crio, 1.5)]), Some(false));
    let figure = Figure::of(&Vec::from_iter((1..=200).rev().map(f64::from)));
    assert_eq!((figure.median, figure.p99), (100.5, 198.0));
}
