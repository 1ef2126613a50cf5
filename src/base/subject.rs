//! The pod that a request turns out to be about. Only its handler finds out, and only the layer around the handler
//! sees how it ends, so the one leaves word for the other.

use std::sync::{Arc, Mutex};

use tracing::Span;

use crate::base::lock;

tokio::task_local! {
    static CURRENT: Subject;
}

#[derive(Clone, Default)]
pub struct Subject(Arc<Mutex<Option<Span>>>);

impl Subject {
    pub fn follow<F: Future>(self, request: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, request)
    }

    pub fn span(&self) -> Span {
        lock(&self.0).clone().unwrap_or_else(Span::none)
    }
}

/// Does nothing outside a request.
pub fn note(span: &Span) {
    let _ = CURRENT.try_with(|subject| lock(&subject.0).replace(span.clone()));
}
