//! Collects the values of several runs, and prints their medians and ranges as a Markdown table.

use crate::shared::median;

/// One measure, with a value for each run.
pub struct Row {
    measure: String,
    ours: Vec<f64>,
    /// The values that ours are compared with. There may be none.
    others: Vec<f64>,
    limit: Option<f64>,
}

impl Row {
    /// Adds the value that this run's is compared with.
    pub fn versus(&mut self, other: f64) -> &mut Self {
        self.others.push(other);
        self
    }

    /// Sets the target, which is for the ratio if there is one, and otherwise for our value.
    pub fn at_most(&mut self, limit: f64) {
        self.limit = Some(limit);
    }
}

/// The rows of one case.
#[derive(Default)]
pub struct Results(Vec<Row>);

/// Returns the median of `values` with the lowest and the highest, or nothing if there are none.
fn median_and_range(values: &[f64]) -> String {
    if values.is_empty() {
        return String::new();
    }
    let middle = median(values);
    let low = values.iter().copied().fold(f64::MAX, f64::min);
    let high = values.iter().copied().fold(f64::MIN, f64::max);
    let decimals = match middle {
        _ if high <= 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{middle:.decimals$} ({low:.decimals$}–{high:.decimals$})")
}

impl Results {
    /// Adds this run's value of `measure`, and returns its row.
    pub fn add(&mut self, measure: &str, ours: f64) -> &mut Row {
        if !self.0.iter().any(|row| row.measure == measure) {
            let measure = measure.into();
            self.0.push(Row { measure, ours: Vec::new(), others: Vec::new(), limit: None });
        }
        let row = self.0.iter_mut().find(|row| row.measure == measure).unwrap();
        row.ours.push(ours);
        row
    }

    pub fn print_header() {
        println!("| Work | Measure | nsrecord | Other | Ratio | Target |");
        println!("|---|---|---|---|---|---|");
    }

    pub fn print(&self, case: &str) {
        for Row { measure, ours, others, limit } in &self.0 {
            let ratios: Vec<f64> =
                ours.iter().zip(others).map(|(ours, other)| ours / other).collect();
            let reached = median(if ratios.is_empty() { ours } else { &ratios });
            let target = match limit {
                Some(limit) if reached <= *limit => format!("≤ {limit}: met"),
                Some(limit) => format!("≤ {limit}: **missed**"),
                None => String::new(),
            };
            let [ours, others, ratios] =
                [ours, others, &ratios].map(|values| median_and_range(values));
            println!("| {case} | {measure} | {ours} | {others} | {ratios} | {target} |");
        }
    }
}
