//! What an NRI plugin that stays connected has last heard of a pod or a container.

use belay::testing::lifecycle::Verb;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Heard {
    #[default]
    Nothing,
    Start,
    Stop,
    Removal,
    RemovalWithoutStop,
}

impl Heard {
    /// The step `Nri`.
    pub fn start_or_stop(&mut self, verb: Verb) {
        match (verb, *self) {
            (Verb::Acquire, _) => *self = Self::Start,
            (Verb::Release, Self::Start) => *self = Self::Stop,
            (Verb::Release, _) => {}
        }
    }

    /// The release of `NriListing`.
    pub fn removal(&mut self) {
        match self {
            Self::Start => *self = Self::RemovalWithoutStop,
            Self::Stop => *self = Self::Removal,
            _ => {}
        }
    }

    pub fn is_owed_nothing(self) -> bool {
        matches!(self, Self::Nothing | Self::Removal)
    }
}
