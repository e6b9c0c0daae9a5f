//! Groups samples by keys. Memory follows the number of rows, not of samples.

use super::{Branch, Hit, Key, Segment, Value, Visitor};
use crate::error::Result;
use foldhash::HashMap;
use std::rc::Rc;

const UNSEEN: u32 = u32::MAX;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// One for each key, in their order.
    pub values: Vec<Value>,
    pub samples: u64,
    pub period: u64,
    /// The samples and the period with the row's code anywhere in the stack, if that was asked for.
    pub total: (u64, u64),
    /// Who called its code and whom that called, if that was asked for.
    pub callers: Vec<Branch>,
    pub callees: Vec<Branch>,
    /// The period in each of the [`Buckets`], if there are any.
    pub timeline: Vec<u64>,
}

/// Equal spans of Unix time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buckets {
    pub start: i64,
    pub step: u64,
    pub count: usize,
}

impl Buckets {
    /// At most `most` buckets that start on round times, so that one can be typed after `--since`.
    pub fn over((from, to): (i64, i64), most: usize) -> Self {
        const MILLISECONDS: [u64; 22] = [
            10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000, 60_000, 120_000,
            300_000, 600_000, 900_000, 1_800_000, 3_600_000, 10_800_000, 21_600_000, 43_200_000,
        ];
        let with_step = |millis: u64| {
            let step = millis * 1_000_000;
            let start = from.saturating_sub(from.rem_euclid(step as i64));
            Self { start, step, count: to.abs_diff(start).div_ceil(step).max(1) as usize }
        };
        let days = (0..16).map(|doubling| 86_400_000 << doubling);
        MILLISECONDS
            .into_iter()
            .chain(days)
            .map(with_step)
            .find(|buckets| buckets.count <= most)
            .unwrap_or(Self { start: from, step: u64::MAX, count: 1 })
    }

    pub fn start_of(self, index: usize) -> i64 {
        self.start.saturating_add_unsigned(self.step.saturating_mul(index as u64))
    }
}

/// The rows of one event, heaviest first.
#[derive(Clone, Debug, Default)]
pub struct EventTable {
    pub period: u64,
    pub rows: Vec<Row>,
}

impl EventTable {
    pub fn sort(&mut self) {
        let weight = |row: &Row| (row.total.1, row.period, row.samples);
        self.rows.sort_unstable_by(|a, b| (weight(b), &a.values).cmp(&(weight(a), &b.values)));
    }
}

/// Numbers the distinct values that some of the keys take together.
#[derive(Default)]
pub struct Groups {
    numbers: HashMap<Rc<[Value]>, u32>,
    pub values: Vec<Rc<[Value]>>,
    /// For each of the segment's contexts or locations, and last for an unknown one.
    cache: Vec<u32>,
}

impl Groups {
    pub fn begin_segment(&mut self, entries: usize) {
        self.cache.clear();
        self.cache.resize(entries + 1, UNSEEN);
    }

    #[inline]
    pub fn number(&mut self, index: Option<usize>, values: impl FnOnce() -> Rc<[Value]>) -> u32 {
        let index = index.unwrap_or(self.cache.len() - 1);
        if self.cache[index] == UNSEEN {
            self.cache[index] = self.intern(values());
        }
        self.cache[index]
    }

    pub fn intern(&mut self, values: Rc<[Value]>) -> u32 {
        *self.numbers.entry(values).or_insert_with_key(|values| {
            self.values.push(values.clone());
            self.values.len() as u32 - 1
        })
    }

    /// The number of what the keys that are not of code say of a context. The others' places are empty.
    #[inline]
    pub fn of_context(&mut self, keys: &[Key], segment: &Segment, id: u32) -> u32 {
        let value = |key: &Key| {
            (!key.is_of_code()).then(|| key.of_sample(segment, segment.context(id), None, 0))?
        };
        self.number(segment.dictionary.contexts.index(id), || keys.iter().map(value).collect())
    }
}

/// What the keys that are of code say of a location. The others' places are empty.
pub fn code_values(keys: &[Key], segment: &Segment, location: u32) -> Rc<[Value]> {
    keys.iter()
        .map(|key| {
            key.is_of_code().then(|| key.of_sample(segment, segment.context(0), None, location))?
        })
        .collect()
}

/// A row's values, from those of its parts.
pub fn joined(keys: &[Key], task: &[Value], code: &[Value], cpu: Option<u32>) -> Vec<Value> {
    let value = |(place, key): (usize, &Key)| match key {
        Key::Cpu => cpu.map(|cpu| cpu.to_string().into()),
        _ if key.is_of_code() => code[place].clone(),
        _ => task[place].clone(),
    };
    keys.iter().enumerate().map(value).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Cell {
    event: u32,
    task: u32,
    code: u32,
    cpu: Option<u32>,
}

/// A sample's event, CPU, context and stack.
type SampleIds = (usize, Option<u32>, u32, u32);

#[derive(Default)]
pub struct Tabulator {
    keys: Vec<Key>,
    buckets: Option<Buckets>,
    by_cpu: bool,
    by_code: bool,
    tasks: Groups,
    code: Groups,
    cells: HashMap<Cell, usize>,
    rows: Vec<Row>,
    /// The last sample and its row.
    last: Option<(SampleIds, usize)>,
}

impl Tabulator {
    pub fn new(keys: &[Key], buckets: Option<Buckets>) -> Self {
        Self {
            keys: keys.into(),
            buckets,
            by_cpu: keys.contains(&Key::Cpu),
            by_code: keys.iter().any(|key| key.is_of_code()),
            ..Self::default()
        }
    }

    #[inline]
    fn row_at(&mut self, segment: &Segment, hit: &Hit<'_>, location: u32) -> usize {
        let (keys, dictionary) = (&self.keys, &segment.dictionary);
        let task = self.tasks.of_context(keys, segment, hit.row.context);
        let code = self
            .code
            .number(dictionary.locations.index(location), || code_values(keys, segment, location));
        let cell = Cell {
            event: hit.event_index as u32,
            task,
            code,
            cpu: hit.cpu.filter(|_| self.by_cpu),
        };
        *self.cells.entry(cell).or_insert_with(|| {
            self.rows.push(Row {
                timeline: vec![0; self.buckets.map_or(0, |buckets| buckets.count)],
                ..Row::default()
            });
            self.rows.len() - 1
        })
    }

    /// One table for each of the `events` that the pass found.
    pub fn finish(mut self, events: usize) -> Vec<EventTable> {
        let mut tables = vec![EventTable::default(); events];
        for (cell, index) in self.cells {
            let (task, code) =
                (&self.tasks.values[cell.task as usize], &self.code.values[cell.code as usize]);
            let row = Row {
                values: joined(&self.keys, task, code, cell.cpu),
                ..std::mem::take(&mut self.rows[index])
            };
            let table = &mut tables[cell.event as usize];
            table.period = table.period.saturating_add(row.period);
            table.rows.push(row);
        }
        tables.iter_mut().for_each(EventTable::sort);
        tables
    }
}

impl Visitor for Tabulator {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.tasks.begin_segment(segment.dictionary.contexts.items().len());
        self.code.begin_segment(segment.dictionary.locations.items().len());
        self.last = None;
        Ok(())
    }

    #[inline]
    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        let stack = if self.by_code { hit.row.stack } else { 0 };
        let ids = (hit.event_index, hit.cpu, hit.row.context, stack);
        let index = match self.last {
            Some((last, index)) if last == ids => index,
            _ => self.row_at(segment, hit, segment.leaf(stack)),
        };
        self.last = Some((ids, index));
        let row = &mut self.rows[index];
        (row.samples, row.period) = (row.samples + 1, row.period.saturating_add(hit.row.period));
        if let Some(Buckets { start, step, count }) = self.buckets {
            let bucket = &mut row.timeline
                [((hit.wall.saturating_sub(start).max(0) as u64 / step) as usize).min(count - 1)];
            *bucket = bucket.saturating_add(hit.row.period);
        }
        Ok(())
    }
}
