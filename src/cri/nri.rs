//! What NRI plugins cause beyond the step that called them: resizes, and Events.

use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::Service;
use crate::container::Resize;
use crate::kube::Reason;
use crate::nri::Output;

impl Service {
    pub async fn act_for_nri_plugins(self, mut outputs: mpsc::UnboundedReceiver<Output>) {
        while let Some(output) = outputs.recv().await {
            match output {
                Output::Update(update, reply) => {
                    let resized = self.pods.resize_container(&update.container.clone(), Resize::ByPlugin(update));
                    tokio::spawn(resized.map(|outcome| reply.send(outcome)));
                }
                Output::Dropped(sentence) => self.events.post_on_node(Reason::DroppedNriPlugin, &sentence),
            }
        }
    }
}
