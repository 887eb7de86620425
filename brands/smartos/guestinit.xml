<?xml version="1.0"?>
<!DOCTYPE service_bundle SYSTEM "/usr/share/lib/xml/dtd/service_bundle.dtd.1">
<!--
  Every dependency says restart_on="none". The host reruns mdata:fetch in a running zone, and a
  restart that spread from there to nfs/client would unmount every NFS file system.
-->
<service_bundle type="manifest" name="guestinit">
  <service name="site/guestinit-boot" type="service" version="1">
    <create_default_instance enabled="true"/>
    <single_instance/>

    <dependency name="system" grouping="require_all" restart_on="none" type="service">
      <service_fmri value="svc:/system/filesystem/local:default"/>
      <service_fmri value="svc:/milestone/network:default"/>
    </dependency>
    <!-- It writes the lines of vfstab that this service turns off. -->
    <dependency name="mdata" grouping="optional_all" restart_on="none" type="service">
      <service_fmri value="svc:/smartdc/mdata:fetch"/>
    </dependency>
    <dependency name="helpers" grouping="optional_all" restart_on="none" type="service">
      <service_fmri value="svc:/milestone/name-services:default"/>
      <service_fmri value="svc:/network/routing-setup:default"/>
      <service_fmri value="svc:/network/nfs/nlockmgr:default"/>
    </dependency>

    <dependent name="guestinit-boot_nfs-client" grouping="optional_all" restart_on="none">
      <service_fmri value="svc:/network/nfs/client"/>
    </dependent>
    <dependent name="guestinit-boot_multi-user" grouping="optional_all" restart_on="none">
      <service_fmri value="svc:/milestone/multi-user"/>
    </dependent>

    <exec_method type="method" name="start" timeout_seconds="90"
        exec="/opt/local/lib/svc/method/guestinit boot"/>
    <exec_method type="method" name="stop" timeout_seconds="30"
        exec="/opt/local/lib/svc/method/guestinit shutdown"/>

    <property_group name="startd" type="framework">
      <propval name="duration" type="astring" value="transient"/>
    </property_group>

    <template>
      <common_name>
        <loctext xml:lang="C">Mount Triton NFS volumes</loctext>
      </common_name>
    </template>
  </service>

  <service name="site/guestinit" type="service" version="1">
    <create_default_instance enabled="true"/>
    <single_instance/>

    <dependency name="system" grouping="require_all" restart_on="none" type="service">
      <service_fmri value="svc:/system/filesystem/local:default"/>
      <service_fmri value="svc:/milestone/network:default"/>
    </dependency>
    <dependency name="boot" grouping="optional_all" restart_on="none" type="service">
      <service_fmri value="svc:/site/guestinit-boot:default"/>
    </dependency>

    <!-- At shutdown the volumes' users stop first. -->
    <dependent name="guestinit_multi-user" grouping="optional_all" restart_on="none">
      <service_fmri value="svc:/milestone/multi-user"/>
    </dependent>

    <exec_method type="method" name="start" timeout_seconds="0"
        exec="/opt/local/lib/svc/method/guestinit run"/>
    <exec_method type="method" name="stop" timeout_seconds="15" exec=":kill"/>
    <exec_method type="method" name="refresh" timeout_seconds="15"
        exec="/opt/local/lib/svc/method/guestinit reload"/>

    <!-- A "child" service is restarted however often it exits, and never left in maintenance. -->
    <property_group name="startd" type="framework">
      <propval name="duration" type="astring" value="child"/>
      <propval name="ignore_error" type="astring" value="core,signal"/>
    </property_group>

    <template>
      <common_name>
        <loctext xml:lang="C">Follow Triton NFS volumes when they move</loctext>
      </common_name>
    </template>
  </service>

  <!-- The daemon enables and disables it. It depends on nothing that a restart could reach. -->
  <service name="site/guestinit-relay" type="service" version="1">
    <create_default_instance enabled="false"/>
    <single_instance/>

    <dependency name="system" grouping="require_all" restart_on="none" type="service">
      <service_fmri value="svc:/system/filesystem/local:default"/>
    </dependency>

    <!-- At shutdown it stops after the volumes are unmounted. -->
    <dependent name="guestinit-relay_boot" grouping="optional_all" restart_on="none">
      <service_fmri value="svc:/site/guestinit-boot"/>
    </dependent>

    <exec_method type="method" name="start" timeout_seconds="0"
        exec="/opt/local/lib/svc/method/guestinit relay"/>
    <exec_method type="method" name="stop" timeout_seconds="15" exec=":kill"/>

    <property_group name="startd" type="framework">
      <propval name="duration" type="astring" value="child"/>
      <propval name="ignore_error" type="astring" value="core,signal"/>
    </property_group>

    <template>
      <common_name>
        <loctext xml:lang="C">Relay a moved NFS volume's old address</loctext>
      </common_name>
    </template>
  </service>
</service_bundle>
