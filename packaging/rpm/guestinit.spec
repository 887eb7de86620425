# Made from the bundle, so that one package fits every distribution with Python 3.9 and systemd.
# It uses no distribution's macros, and build.sh adds the changelog.
%global home %{_prefix}/lib/guestinit
%global units %{_prefix}/lib/systemd/system
# RHEL 8's python3 is 3.6, and it has later ones beside that.
%global python (python3 >= 3.9 or python3.12 or python3.11 or python39)
%global _buildhost reproducible
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global __os_install_post %{nil}

Name:           guestinit
Version:        %{release_version}
Release:        1
Summary:        Mounts NFS volumes and follows them when they move
Group:          System Environment/Daemons
License:        MPL-2.0 AND Apache-2.0 AND BSD-3-Clause AND ISC AND MIT
Source0:        bundle.tar.gz
Source1:        python.sh
BuildArch:      noarch
AutoReqProv:    no
Requires:       %{python}
Requires(post): %{python}
Recommends:     iproute, nfs-utils, nftables
Suggests:       python3-cryptography
Provides:       %{bundled}

%description
An NFS mount remembers an address, so when a volume moves its clients hang.
guestinit learns where volumes are from Triton's metadata or from DNS, mounts
them at boot, and moves each mount to its volume's new address with open files
and locks kept.

%prep
%setup -q

%build

%install
mkdir -p %{buildroot}%{home} %{buildroot}%{units} %{buildroot}%{_bindir}
mkdir -p %{buildroot}/etc/guestinit/conf.d
cp -r lib %{buildroot}%{home}
# Some of the libraries' modules begin as scripts do, and none is run as one.
find %{buildroot}%{home} -name '*.py' -exec sed -i '1{/^#!/d}' {} +
cp launcher.py %{buildroot}%{home}/guestinit
install -m 755 %{SOURCE1} %{buildroot}%{home}/python
printf '#!/bin/sh\nexec %{home}/python %{home}/guestinit "$@"\n' >%{buildroot}%{_bindir}/guestinit
chmod 755 %{buildroot}%{_bindir}/guestinit
cp brands/kvm/systemd/* %{buildroot}%{units}
cp -r share %{buildroot}%{_prefix}
mv %{buildroot}%{_datadir}/zsh/vendor-completions %{buildroot}%{_datadir}/zsh/site-functions
gzip -9n %{buildroot}%{_mandir}/man1/*

# Stopping or restarting the services unmounts nothing.
%post
%{home}/python -m compileall -q -f %{home}/lib || :
if [ "$1" -eq 1 ]; then
    systemctl --quiet --no-reload enable guestinit.service || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl try-restart guestinit.service || :
fi

%preun
if [ "$1" -eq 0 ]; then
    if [ -d /run/systemd/system ]; then
        systemctl stop guestinit.service guestinit-boot.service || :
        # This names the mounts that still need it.
        %{_bindir}/guestinit leave || :
    fi
    systemctl --quiet --no-reload disable guestinit.service || :
    find %{home} -path '*/__pycache__*' -delete || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%files
%license LICENSE
%doc README.md docs
%dir /etc/guestinit
%dir /etc/guestinit/conf.d
%{_bindir}/guestinit
%{home}
%{units}/guestinit*.service
%{_mandir}/man1/guestinit*.1.gz
%{_datadir}/bash-completion/completions/guestinit
%{_datadir}/fish/vendor_completions.d/guestinit.fish
%{_datadir}/zsh/site-functions/_guestinit
