//! Gives questions about binaries to workers, so that a slow or hanging file never holds up the writer for long.

use super::questions::Question;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::host::{Job, Pool};
use crate::symbols::{Answer, Held, Library};
use crate::sys;
use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use std::sync::Arc;

/// Jobs that have taken this long are not waited for again.
const HOPELESS: u64 = 10 * SECOND;

pub struct Reply {
    pub segment: u64,
    pub binary: u32,
    pub answer: Answer,
}

/// Disconnects when the last of some jobs has ended, so that the writer wakes once for all of them.
pub type Round = Receiver<()>;

pub struct Symbolizer {
    library: Arc<Library>,
    pool: Pool,
    replies: (Sender<Reply>, Receiver<Reply>),
    /// The rounds of questions that are not over, and when each began.
    rounds: Vec<(Round, u64)>,
}

pub fn is_over(round: &Round) -> bool {
    round.try_recv() == Err(TryRecvError::Disconnected)
}

impl Symbolizer {
    pub fn new(library: Arc<Library>) -> Self {
        Self {
            library,
            // A large table can take seconds on a busy host, and a question that is dropped is never asked again.
            pool: Pool::new("nsr-symbols", false, 100 * MILLISECOND, 60 * SECOND),
            replies: unbounded(),
            rounds: Vec::new(),
        }
    }

    fn submit<T: Send + 'static>(
        &self,
        items: Vec<T>,
        lane: fn(&T) -> u64,
        work: impl Fn(&Library, T) + Clone + Send + 'static,
    ) -> Round {
        let (alive, round) = bounded(0);
        let job = |item: T| -> Job {
            let (library, work, alive, lane) =
                (self.library.clone(), work.clone(), alive.clone(), lane(&item));
            let job = move || {
                work(&library, item);
                drop(alive);
            };
            (Some(lane), Box::new(job))
        };
        self.pool.submit(items.into_iter().map(job).collect::<Vec<_>>());
        round
    }

    pub fn ask(&mut self, questions: Vec<Question>) -> Round {
        let replies = self.replies.0.clone();
        let work =
            move |library: &Library, Question { segment, binary, subject, offsets }: Question| {
                let _ = replies.send(Reply {
                    segment,
                    binary,
                    answer: library.answer(&subject, (segment, binary), offsets),
                });
            };
        let (round, now) =
            (self.submit(questions, |question| question.subject.lane(), work), clock::now());
        self.rounds.retain(|(round, began)| !is_over(round) && began + HOPELESS > now);
        self.rounds.push((round.clone(), now));
        round
    }

    pub fn load_unwind_table(&self, held: Arc<Held>) -> Round {
        self.submit(
            vec![held],
            |held| held.lane(),
            |library, held| library.load_unwind_table(&held),
        )
    }

    pub fn open_rounds(&self) -> Vec<Round> {
        self.rounds.iter().map(|(round, _)| round.clone()).collect()
    }

    pub fn replies(&self) -> impl Iterator<Item = Reply> {
        self.replies.1.try_iter()
    }

    /// Replaces workers that are stuck.
    pub fn nudge(&self) {
        self.pool.submit([]);
    }

    /// The work of each second: lets go of the files and tables that nothing uses.
    pub fn tend(&self, trims: bool) {
        match (self.library.holdings.take_unused(), self.library.expire(clock::now()) || trims) {
            (None, false) => self.nudge(),
            (unused, has_freed) => self.pool.run(move || {
                drop(unused);
                if has_freed {
                    sys::release_free_memory();
                }
            }),
        }
    }
}
