//! What the commands print. All text passes through here, so none from a pod or a plugin can drive the terminal.

use std::io::{ErrorKind, IsTerminal, Write, stdout};

use clap::builder::styling::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::base::error::{Context, Error, Result};
use crate::base::text::printable;

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Args)]
pub struct Output {
    /// A table for a person, or JSON for a script
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Output {
    pub fn show<T: Serialize>(&self, value: &T, describe: impl FnOnce(&T) -> Page) -> Result<()> {
        match self.output {
            Format::Table => print(&describe(value).render(takes_colour(&stdout()))),
            Format::Json => print(&(harmless_json(&serde_json::to_string_pretty(value)?) + "\n")),
        }
    }
}

/// A reader that has had enough, as `head` has, is no error.
pub fn print(text: &str) -> Result<()> {
    match stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("writing the output"),
    }
}

pub fn complain(error: &Error) {
    eprintln!("belay: {}", printable(&error.message));
}

pub fn takes_colour(stream: &impl IsTerminal) -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    stream.is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
}

/// JSON must escape only the first 32 characters, and a terminal obeys more than those.
pub fn harmless_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c > '~' && printable(&c.to_string()) != c.to_string() {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

pub struct Cell(Style, String);

pub fn cell(style: Style, text: impl AsRef<str>) -> Cell {
    Cell(style, printable(text.as_ref()))
}

pub fn plain(text: impl AsRef<str>) -> Cell {
    cell(PLAIN, text)
}

/// Tables, one below the other.
#[derive(Default)]
pub struct Page(Vec<Vec<Vec<Cell>>>);

impl Page {
    /// With no rows it shows nothing, and with no headings only its rows.
    pub fn table(mut self, headings: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Self {
        let mut rows: Vec<_> = rows.into_iter().collect();
        if !rows.is_empty() && !headings.is_empty() {
            rows.insert(0, headings.iter().map(|heading| cell(HEADING, heading)).collect());
        }
        self.0.extend((!rows.is_empty()).then_some(rows));
        self
    }

    pub fn lines(self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.table(&[], lines.into_iter().map(|line| vec![plain(line)]))
    }

    pub fn render(&self, with_colour: bool) -> String {
        self.0.iter().map(|rows| render(rows, with_colour)).collect::<Vec<_>>().join("\n")
    }
}

fn render(rows: &[Vec<Cell>], with_colour: bool) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.1.chars().count())).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let mut table = String::new();
    for row in rows {
        let mut line = String::new();
        for (Cell(style, text), width) in row.iter().zip(&widths) {
            let style = if with_colour && !text.is_empty() { *style } else { PLAIN };
            line += &format!("{style}{text}{style:#}{}", " ".repeat(width - text.chars().count() + 2));
        }
        table += line.trim_end();
        table.push('\n');
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_does_not_shift_a_column() {
        let page = Page::default().table(&["A", "B"], [vec![cell(BAD, "größe"), plain("\x1b")]]);
        assert_eq!(page.render(false), "A      B\ngröße  \\u{1b}\n");
        assert!(page.render(true).ends_with("\x1b[31mgröße\x1b[0m  \\u{1b}\n"));
    }
}
