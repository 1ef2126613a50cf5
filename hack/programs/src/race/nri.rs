//! Races with NRI plugins, judged by what the plugins have heard.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use super::scenarios::Race;
use super::verdict::Grade::Short;
use super::verdict::prompt;
use belay_lab::nri::{Plugin, plugin};
use belay_lab::request::container;
use belay_lab::wait::within;

impl Race<'_, '_> {
    /// A runtime may send its first events only some time after Synchronize.
    async fn connect(&self, names: &[&str]) -> Result<Vec<Plugin>> {
        let plugins = Vec::from_iter(names.iter().map(|name| plugin(name).reconnecting().spawn()));
        self.until_they_hear(&plugins).await.map(|()| plugins)
    }

    async fn until_they_hear(&self, plugins: &[Plugin]) -> Result<()> {
        let client = &self.stage.client;
        within(prompt(), async || {
            let probe = client.admit("probe")?;
            let id = client.cri.run(&probe).await?;
            client.evict(&probe).await?;
            plugins
                .iter()
                .all(|plugin| !plugin.heard_of(&id).is_empty())
                .then_some(())
                .context("a plugin hears nothing")
        })
        .await
    }

    async fn expect_all_hear_the_end(&mut self, plugins: &[Plugin], id: &str) {
        let _ = self.stage.client.evict(&self.pod).await;
        let misses =
            |plugin: &&Plugin| !plugin.heard_of(id).ends_with(&["StopPodSandbox".into(), "RemovePodSandbox".into()]);
        let count = || plugins.iter().filter(misses).count();
        let has_heard = within(prompt(), async || (count() == 0).then_some(()).context("not yet")).await.is_ok();
        self.verdict.expect(has_heard, Short, format!("{} of {} miss the stop or the removal", count(), plugins.len()));
    }

    pub(super) async fn cancel_in_nri(&mut self) -> Result<()> {
        let plugins = self.connect(&["10-a", "20-b", "30-c"]).await?;
        let mut third = plugins[2].hold("RunPodSandbox");
        let run = self.stage.client.cri.run(&self.pod);
        let id = third.reached().await?.subject;
        run.cancel();
        // Well within the two seconds that a plugin has.
        sleep(Duration::from_millis(500)).await;
        third.open();
        self.expect_all_hear_the_end(&plugins, &id).await;
        Ok(())
    }

    pub(super) async fn fail_nri_stop(&mut self) -> Result<()> {
        let plugins = self.connect(&["10-a", "20-b"]).await?;
        let (id, _) = self.stage.client.launch(&self.pod).await?;
        let mut failure = plugins[0].script("StopPodSandbox", "busy");
        self.expect_all_hear_the_end(&plugins, &id).await;
        failure.reached().await.map(drop)
    }

    pub(super) async fn restart_with_nri(&mut self) -> Result<()> {
        let plugins = self.connect(&["10-a"]).await?;
        let (id, _) = self.stage.client.launch(&self.pod).await?;
        self.stage.daemon.crash().await?;
        self.until_they_hear(&plugins).await?;
        self.expect_all_hear_the_end(&plugins, &id).await;
        Ok(())
    }

    pub(super) async fn register_in_stop(&mut self) -> Result<()> {
        let client = &self.stage.client;
        let stubborn = container("main", &client.image).shell("trap '' TERM; sleep 86400");
        let main = client.cri.launch(&client.cri.run(&self.pod).await?, &self.pod, &stubborn).await?;
        sleep(Duration::from_secs(1)).await;
        let stop = client.cri.stop_container(&main, 2 * prompt().as_secs() as i64);
        sleep(Duration::from_secs(1)).await;
        let late = plugin("10-late").spawn();
        sleep(Duration::from_secs(1)).await;
        anyhow::ensure!(!stop.is_finished(), "the stop was not a long one");
        let other = client.admit("other")?;
        let is_prompt = timeout(prompt(), client.launch(&other)).await.is_ok();
        self.verdict.expect(is_prompt, Short, "no other pod starts until the stop has ended");
        self.verdict.expect(late.is_synchronized(), Short, "the plugin waits for the stop");
        let _ = client.cri.stop_container(&main, 0).await;
        let _ = client.evict(&other).await;
        Ok(())
    }

    pub(super) async fn hang_required_plugin(&mut self) -> Result<()> {
        let plugins = self.connect(&["10-needed"]).await?;
        let client = &self.stage.client;
        let pod = self.pod.clone().annotation("required-plugins.noderesource.dev", "[needed]");
        let id = client.cri.run(&pod).await?;
        let mut hang = plugins[0].hold("CreateContainer");
        let launched = client.cri.launch(&id, &pod, &container("main", &client.image)).await;
        hang.reached().await?;
        self.verdict.expect(launched.is_err(), Short, "the container starts without it");
        Ok(())
    }
}
