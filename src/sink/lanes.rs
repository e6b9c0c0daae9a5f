//! The sources of watermarks: each reader, and the supervisor.

use crate::ring::Kick;
use foldhash::HashMap;
use std::sync::Arc;

struct Lane {
    watermark: u64,
    kick: Arc<Kick>,
    is_kicked: bool,
}

#[derive(Default)]
pub struct Lanes {
    lanes: HashMap<u32, Lane>,
    lowest: u64,
}

impl Lanes {
    /// The time before which every lane has delivered everything.
    pub fn watermark(&self) -> u64 {
        self.lowest
    }

    pub fn add(&mut self, lane: u32, since: u64, kick: Arc<Kick>) {
        self.lanes.insert(lane, Lane { watermark: since, kick, is_kicked: false });
        self.find_lowest();
    }

    pub fn raise(&mut self, lane: u32, time: u64) {
        let Some(lane) = self.lanes.get_mut(&lane) else { return };
        let was_lowest = lane.watermark == self.lowest;
        (lane.watermark, lane.is_kicked) = (lane.watermark.max(time), false);
        if was_lowest {
            self.find_lowest();
        }
    }

    fn find_lowest(&mut self) {
        self.lowest = self.lanes.values().map(|lane| lane.watermark).min().unwrap_or(0);
    }

    /// Asks those that are behind `time` for a watermark before their deadline.
    pub fn hurry(&mut self, time: u64) {
        for lane in self.lanes.values_mut().filter(|lane| !lane.is_kicked && lane.watermark < time)
        {
            lane.is_kicked = true;
            lane.kick.kick();
        }
    }
}
